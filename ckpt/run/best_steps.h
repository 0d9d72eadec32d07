// The metrics of a run's steps, and the rule by which the best of them stay. Both are extensions of
// each step's manifest, so they are committed with the step. docs/format.md gives their forms.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/model/tensor.h"
#include "ckpt/prune.h"

namespace shardkeep {

// Returns "min" or "max".
std::string_view BestName(Best best);

// Throws Error (kInvalidArgument), which names `option`, unless `text` is "min" or "max".
Best ParseBest(std::string_view text, std::string_view option);

// Returns `given`, with what it leaves open taken from `stored`. Where steps are to be kept and
// neither has a direction, the lowest metric is the best. Throws Error (kInvalidArgument), which
// names `run`, if the two directions differ.
BestRule CompleteRule(const BestRule& given, const BestRule& stored, const std::string& run);

void StoreRule(const BestRule& rule, Attributes& extensions);
BestRule StoredRule(const Attributes& extensions);

// Returns the steps that have a metric other than NaN, the best first. Of equal ones the earlier
// step is the better.
std::vector<int64_t> RankSteps(const StepMetricMap& metrics, Best best);

}  // namespace shardkeep
