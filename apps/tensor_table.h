// Tensors, as a person wants to read them.
#pragma once

#include <span>
#include <string>
#include <utility>
#include <vector>

#include "ckpt/model/source.h"

namespace shardkeep {

// "whole", "dim 1: 6 x 384", "dim 0: 25129 + 25128", "7 flat ranges", "alias of 'wte.weight'".
std::string DescribeCut(const TensorInfo& tensor);

// One row for all tensors that differ only in a number of their name, as "h.{0..11}.ln_1.bias".
void PrintFoldedTensors(std::span<const TensorInfo> tensors);

// "160 tensors and 7 objects, 523 MiB"
std::string Summarize(const Contents& contents);

// Takes pairs of a name and a reason, and returns "'a' and 'b' (one reason); 'c' (another)".
std::string ListByReason(const std::vector<std::pair<std::string, std::string>>& entries);

}  // namespace shardkeep
