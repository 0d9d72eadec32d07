// The few questions about values that a translation must ask while it is planned. Memory is
// bounded.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "ckpt/model/source.h"

namespace shardkeep {

// In dtype, shape and bytes. Aliases need no reading, and neither do tensors that have digests.
bool AreSameTensor(const Source& source, size_t a, size_t b);

bool IsAllZero(const Source& source, size_t tensor);

// The value of a tensor of one element, or of a number, if it is whole and not negative.
std::optional<int64_t> CountIn(const Source& source, size_t tensor);
std::optional<int64_t> CountIn(const Value& value);

}  // namespace shardkeep
