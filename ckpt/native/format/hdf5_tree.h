// Writes HDF5's version 2 B-trees.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "ckpt/native/format/hdf5_encoding.h"

namespace shardkeep::hdf5 {

// What a tree indexes. The numbers are those of the file format.
enum class TreeType : uint8_t { kHugeObjects = 1, kLinkNames = 5, kAttributeNames = 8 };

// Appends a balanced tree to `area`, and returns the address of its header. `records` holds one or
// more records of `record_bytes` each, in the order of their keys.
int64_t AppendTree(TreeType type, std::string_view records, size_t record_bytes, Area& area);

}  // namespace shardkeep::hdf5
