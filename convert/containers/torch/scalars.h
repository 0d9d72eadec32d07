// Reads the numbers in an optimizer's state, which PyTorch may keep as tensors.
#pragma once

#include <optional>
#include <string>

#include "ckpt/model/value.h"
#include "convert/containers/stored/file_set.h"
#include "convert/containers/torch/torch_file.h"

namespace shardkeep {

// Returns how many elements the tensors in `value`, a part of `file`, have in all. An empty tensor
// counts as one, so the result is 0 only if there are no tensors.
double ElementsIn(const Value& value, const TorchFile& file);

// Returns the number in `bytes`, which are one element of `dtype`. A whole number becomes an int,
// and a complex number None.
Value ScalarFromBytes(DType dtype, const std::string& bytes);

// Returns `value`, the entry `key` of an optimizer's state in `file`, as a plain value. A tensor
// without dimensions becomes a number, and so does a "step" of shape [1]. Returns nothing if
// `value` holds any other tensor.
std::optional<Value> ScalarOf(const std::string& key, const Value& value, const TorchFile& file,
                              const FileSet& files);

}  // namespace shardkeep
