// Answers the few questions about tensors' values that come up while a conversion is planned. Each
// function reads in small steps, so its memory is bounded.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "ckpt/model/source.h"

namespace shardkeep {

// Returns whether the tensors at the indices `a` and `b` have the same dtype, shape and bytes.
// Nothing is read if one is an alias of the other, or if both have digests.
bool AreSameTensor(const Source& source, size_t a, size_t b);

bool IsAllZero(const Source& source, size_t tensor);

// These return the value of a tensor of one element, or of a number, if it is whole and not
// negative.
std::optional<int64_t> CountIn(const Source& source, size_t tensor);
std::optional<int64_t> CountIn(const Value& value);

}  // namespace shardkeep
