// Maps tensors to HDF5 datasets, in shards and views alike. Call these functions only within
// BuildHdf5Image.
#pragma once

#include <string>
#include <string_view>

#include "ckpt/model/tensor.h"
#include "ckpt/native/format/hdf5_image.h"

namespace shardkeep {

// Returns `tensor_name` as the name of a dataset. It percent-escapes '/', '%', '@' and control
// characters, and the names "" and ".".
std::string DatasetName(std::string_view tensor_name);

// Returns the name of the dataset for `piece`. If a shard has several pieces of the tensor, the
// piece's offset follows the name, as in "name@0,768".
std::string PieceDatasetName(const TensorInfo& tensor, const Box& piece, bool is_only_piece);

Hdf5Id MakeType(DType dtype);

// Returns `box` in elements of the HDF5 type that MakeType gives. For packed dtypes those are
// bytes, and trailing dimensions are merged until a row is a whole number of bytes.
Box DatasetBox(const TensorInfo& tensor, const Box& box);

Hdf5Id MakeSpace(const Dims& shape);

// Returns the creation properties of a dataset that gets its place in the file at once, and whose
// data HDF5 never writes.
Hdf5Id ContiguousProperties();

// Creates a dataset for `box` of `tensor`, with the attributes `name`, `dtype`, `global_shape` and
// `offset`.
Hdf5Id CreateDataset(hid_t file, const std::string& name, const TensorInfo& tensor, const Box& box,
                     hid_t creation_properties);

void WriteAttribute(hid_t object, const char* name, std::string_view text);

}  // namespace shardkeep
