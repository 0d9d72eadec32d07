// Reads NumPy's arrays and scalars from the nodes of a pickle.
#pragma once

#include <cstdint>
#include <optional>

#include "ckpt/model/value.h"
#include "convert/containers/pickle/pickle.h"

namespace shardkeep {

// Returns a NumPy array of numbers as a value tagged "ndarray", and a NumPy scalar as a plain
// number. Returns nothing for any other `node`, such as an array of strings. Adds the number of
// bytes that it has copied to `copied_bytes`.
std::optional<Value> NumpyValue(PyNode node, int64_t& copied_bytes);

}  // namespace shardkeep
