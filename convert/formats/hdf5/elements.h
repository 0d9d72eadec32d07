// Maps HDF5's types to dtypes, and reads small data as Values. These functions call libhdf5 on
// untrusted files, so use them only within RunConfined.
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

// Returns the dtype whose bits are laid out like the HDF5 `type`, if there is one.
std::optional<Hdf5Element> ElementOf(hid_t type);

// Returns a phrase for `type` to use in messages, such as "a float of 128 bits" or "a reference".
std::string DescribeType(hid_t type);

// Returns the shape of the dataspace `space`. Throws Error (kCorrupt), naming the dataset `path`,
// if no tensor could have that shape.
Dims ShapeOf(hid_t space, const std::string& path);

// Fills a buffer with all elements of an attribute or a dataset, in the given type.
using ElementReader = std::function<herr_t(hid_t type, void* out)>;

// Returns the numbers, text or opaque bytes that `read` delivers, in nested lists unless `space` is
// scalar. Returns nothing for other types, and for more data than an object should hold.
std::optional<Value> ReadValue(hid_t type, hid_t space, const std::string& path,
                               const ElementReader& read);

}  // namespace shardkeep
