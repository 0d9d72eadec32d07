// Describes tensors and checkpoints in short texts for people to read.
#pragma once

#include <span>
#include <string>
#include <utility>
#include <vector>

#include "ckpt/model/source.h"

namespace shardkeep {

// Returns how `tensor` is cut, such as "whole", "dim 1: 6 x 384", "dim 0: 25129 + 25128", "7 flat
// ranges" or "alias of 'wte.weight'".
std::string DescribeCut(const TensorInfo& tensor);

// Prints a table of `tensors`. Those that differ only in a number in their names share one row,
// such as "h.{0..11}.ln_1.bias".
void PrintFoldedTensors(std::span<const TensorInfo> tensors);

// Returns a summary such as "160 tensors and 7 objects, 523 MiB".
std::string Summarize(const Contents& contents);

// Takes pairs of a name and a reason, and returns "'a' and 'b' (one reason); 'c' (another)".
std::string ListByReason(const std::vector<std::pair<std::string, std::string>>& entries);

}  // namespace shardkeep
