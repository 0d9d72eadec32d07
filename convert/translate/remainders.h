// Master weights that are stored as a BF16 weight and the 16 bits that it lacks. The trainer keeps
// those in the I16 "optimizer.remainder.<name>", and Megatron's precision-aware optimizer in the
// place of its masters, as I16 or F32. Results are lazy.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "ckpt/model/source.h"

namespace shardkeep {

// "optimizer.remainder.<name>"
std::string RemainderName(std::string_view name);

// The names of all such tensors, whether or not their weights are there.
std::vector<std::string> RemainderNames(const Source& source);

// Replaces each remainder that has its BF16 weight by an F32 master. Weights stay as they are.
SourcePtr WithRemaindersJoined(SourcePtr source);

// Replaces each F32 "optimizer.master.<name>" and its weight by the master's two halves. The stored
// weight is never one of them, since it may have been rounded the other way.
SourcePtr WithMastersSplit(SourcePtr source);

}  // namespace shardkeep
