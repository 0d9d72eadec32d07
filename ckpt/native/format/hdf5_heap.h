// Writes HDF5's "dense storage" of links and attributes: a fractal heap that holds their messages,
// and a B-tree that finds them by the hashes of their names.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "ckpt/native/format/hdf5_encoding.h"

namespace shardkeep::hdf5 {

struct NamedMessage {
  std::string_view name;
  std::string_view message;
};

// The addresses of the heap and of the tree. There are none if nothing is stored.
struct DenseStorage {
  int64_t heap = kNoAddress;
  int64_t names = kNoAddress;
};

// Appends the storage for `links` to `area`. Throws Error (kUnsupported) if they take over 2 GiB.
DenseStorage AppendLinks(std::span<const NamedMessage> links, Area& area);

// Appends the storage for `attributes`, which may be of any size, to `area`.
DenseStorage AppendAttributes(std::span<const NamedMessage> attributes, Area& area);

}  // namespace shardkeep::hdf5
