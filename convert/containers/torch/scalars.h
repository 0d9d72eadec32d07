// The numbers in an optimizer's state, which PyTorch may keep as tensors.
#pragma once

#include <optional>
#include <string>

#include "ckpt/model/value.h"
#include "convert/containers/stored/file_set.h"
#include "convert/containers/torch/torch_file.h"

namespace shardkeep {

// The elements of the tensors in `value`, counting an empty one as one.
double ElementsIn(const Value& value, const TorchFile& file);

// The value of a tensor of one element. A whole number becomes an int.
Value ScalarFromBytes(DType dtype, const std::string& bytes);

// One entry of an optimizer's state, if it is a plain value or a tensor that stands for a number.
std::optional<Value> ScalarOf(const std::string& key, const Value& value, const TorchFile& file,
                              const FileSet& files);

}  // namespace shardkeep
