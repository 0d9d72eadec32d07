// How tensors appear in HDF5, in shards and views alike. Use within BuildHdf5Image only.
#pragma once

#include <string>
#include <string_view>

#include "ckpt/model/tensor.h"
#include "ckpt/native/format/hdf5_image.h"

namespace shardkeep {

// Percent-escapes '/', '%', '@' and control characters, and the names "" and ".".
std::string DatasetName(std::string_view tensor_name);

// In a shard with several pieces of the tensor, the offset follows: "name@0,768".
std::string PieceDatasetName(const TensorInfo& tensor, const Box& piece, bool is_only_piece);

Hdf5Id MakeType(DType dtype);

// The box in elements of MakeType. For packed dtypes these are bytes, and trailing dimensions are
// merged until a row is a whole number of them.
Box DatasetBox(const TensorInfo& tensor, const Box& box);

Hdf5Id MakeSpace(const Dims& shape);

// For a dataset that gets its place in the file at once, and that HDF5 never writes.
Hdf5Id ContiguousProperties();

// A dataset for `box`, with the attributes `name`, `dtype`, `global_shape` and `offset`.
Hdf5Id CreateDataset(hid_t file, const std::string& name, const TensorInfo& tensor, const Box& box,
                     hid_t creation_properties);

void WriteAttribute(hid_t object, const char* name, std::string_view text);

}  // namespace shardkeep
