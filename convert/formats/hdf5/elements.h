// HDF5's types as dtypes and values. Use within RunConfined only.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include <hdf5.h>

#include "ckpt/model/box.h"
#include "ckpt/model/dtype.h"
#include "ckpt/model/value.h"

namespace shardkeep {

struct Hdf5Element {
  DType dtype = DType::kU8;
  bool big_endian = false;
};

// The dtype that has the same bits, if any has.
std::optional<Hdf5Element> ElementOf(hid_t type);

// "a 128-bit float", "a reference".
std::string DescribeType(hid_t type);

// Throws Error (kCorrupt) if no tensor could have it. `path` is for the message.
Dims ShapeOf(hid_t space, const std::string& path);

// Fills a buffer with all elements of an attribute or a dataset, in the given type.
using ElementReader = std::function<herr_t(hid_t type, void* out)>;

// Numbers, text and opaque bytes, in nested lists unless scalar. Empty for other types, and for
// more than an object should hold.
std::optional<Value> ReadValue(hid_t type, hid_t space, const std::string& path,
                               const ElementReader& read);

}  // namespace shardkeep
