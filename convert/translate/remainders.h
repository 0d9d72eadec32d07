// Converts between FP32 master weights and their split form: a BF16 weight, and a remainder with
// the 16 bits that it lacks. Our trainer keeps remainders as I16 in "optimizer.remainder.<name>".
// Megatron's precision-aware optimizer keeps them in the place of its master weights, as I16 or
// F32. The results are computed as they are read.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "ckpt/model/source.h"

namespace shardkeep {

// Returns "optimizer.remainder.<name>".
std::string RemainderName(std::string_view name);

// Returns the names of all remainders in `source`, whether or not their weights are there.
std::vector<std::string> RemainderNames(const Source& source);

// Returns `source` with each remainder that has its BF16 weight replaced by an F32 master weight.
// The weights stay as they are.
SourcePtr WithRemaindersJoined(SourcePtr source);

// Returns `source` with each F32 "optimizer.master.<name>" and its weight replaced by the master
// weight's two halves: a BF16 weight and a remainder. The stored weight is never kept, since it may
// have been rounded the other way.
SourcePtr WithMastersSplit(SourcePtr source);

}  // namespace shardkeep
