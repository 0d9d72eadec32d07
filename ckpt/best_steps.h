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

namespace shardkeep {

// Whether the lowest metric is the best, or the highest.
enum class Best : uint8_t { kMin, kMax };

std::string_view BestName(Best best);  // "min"

// Throws Error (kInvalidArgument), which names `option`, unless `text` is "min" or "max".
Best ParseBest(std::string_view text, std::string_view option);

// What a job has said about the best steps. A field is empty if nothing was said about it.
struct BestRule {
  std::optional<int64_t> keep_best;
  std::optional<Best> best;

  bool empty() const { return !keep_best && !best; }
};

// Returns `given`, with what it leaves open taken from `stored`. Where steps are to be kept and
// neither has a direction, the lowest metric is the best. Throws Error (kInvalidArgument), which
// names `run`, if the two directions differ.
BestRule CompleteRule(const BestRule& given, const BestRule& stored, const std::string& run);

void StoreRule(const BestRule& rule, Attributes& extensions);
BestRule StoredRule(const Attributes& extensions);

void StoreMetric(double metric, Attributes& extensions);
std::optional<double> StoredMetric(const Attributes& extensions);

// Steps with their metrics, if they have one.
using StepMetricMap = std::map<int64_t, std::optional<double>>;

// Returns the steps that have a metric other than NaN, the best first. Of equal ones the earlier
// step is the better.
std::vector<int64_t> RankSteps(const StepMetricMap& metrics, Best best);

}  // namespace shardkeep
