#pragma once

#include <cstdint>
#include <optional>

#include "ckpt/model/value.h"
#include "convert/containers/pickle/pickle.h"

namespace shardkeep {

// A NumPy array of numbers as an "ndarray", or a scalar as a plain number. Empty for anything else,
// such as an array of strings. Adds the bytes that it has copied to `copied_bytes`.
std::optional<Value> NumpyValue(PyNode node, int64_t& copied_bytes);

}  // namespace shardkeep
