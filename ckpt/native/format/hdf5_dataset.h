// Says what name and shape a tensor has as an HDF5 dataset.
#pragma once

#include <string>
#include <string_view>

#include "ckpt/model/tensor.h"

namespace shardkeep {

// Returns `tensor_name` as the name of a dataset. It percent-escapes '/', '%', '@' and control
// characters, and the names "" and ".".
std::string DatasetName(std::string_view tensor_name);

// Returns the name of the dataset for `piece`. If a shard has several pieces of the tensor, the
// piece's offset follows the name, as in "name@0,768".
std::string PieceDatasetName(std::string_view tensor_name, const Box& piece, bool is_only_piece);

// Returns `box` in elements of the dataset's type. For packed dtypes those are bytes, and trailing
// dimensions are merged until a row is a whole number of bytes.
Box DatasetBox(const TensorInfo& tensor, const Box& box);

}  // namespace shardkeep
