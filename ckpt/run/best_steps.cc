#include "ckpt/run/best_steps.h"

#include <algorithm>
#include <cmath>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"

namespace shardkeep {
namespace {

constexpr const char* kKeepBestExtension = "keep_best";
constexpr const char* kBestExtension = "best";

std::string_view ExtensionOrEmpty(const Attributes& extensions, const char* key) {
  const auto found = extensions.find(key);
  return found == extensions.end() ? std::string_view() : found->second;
}

std::optional<Best> BestNamed(std::string_view text) {
  for (const Best best : {Best::kMin, Best::kMax}) {
    if (text == BestName(best)) return best;
  }
  return std::nullopt;
}

}  // namespace

std::string_view BestName(Best best) { return best == Best::kMin ? "min" : "max"; }

Best ParseBest(std::string_view text, std::string_view option) {
  if (const std::optional<Best> best = BestNamed(text)) return *best;
  Fail(ErrorKind::kInvalidArgument, "{} is {}. Give 'min' or 'max'.", option, Quoted(text));
}

BestRule CompleteRule(const BestRule& given, const BestRule& stored, const std::string& run) {
  if (given.best && stored.best && given.best != stored.best) {
    Fail(ErrorKind::kInvalidArgument, {{"To rank them as before", {Unset(Option::kBest)}}},
         "{}: the run's steps were saved with best = '{}', and '{}' would take its worst steps for "
         "its best. To rank steps the other way, save them into a new run.",
         run, BestName(*stored.best), BestName(*given.best));
  }
  BestRule rule{given.keep_best ? given.keep_best : stored.keep_best,
                given.best ? given.best : stored.best};
  if (rule.keep_best.value_or(0) > 0 && !rule.best) rule.best = Best::kMin;
  return rule;
}

void StoreRule(const BestRule& rule, Attributes& extensions) {
  if (rule.keep_best) extensions[kKeepBestExtension] = std::to_string(*rule.keep_best);
  if (rule.best) extensions[kBestExtension] = BestName(*rule.best);
}

BestRule StoredRule(const Attributes& extensions) {
  return {ParseDecimal(ExtensionOrEmpty(extensions, kKeepBestExtension)),
          BestNamed(ExtensionOrEmpty(extensions, kBestExtension))};
}

std::vector<int64_t> RankSteps(const StepMetricMap& metrics, Best best) {
  std::vector<std::pair<double, int64_t>> ranked;
  for (const auto& [step, metric] : metrics) {
    if (!metric || std::isnan(*metric)) continue;
    ranked.emplace_back(best == Best::kMin ? *metric : -*metric, step);
  }
  std::ranges::sort(ranked);
  std::vector<int64_t> steps;
  steps.reserve(ranked.size());
  for (const auto& [key, step] : ranked) steps.push_back(step);
  return steps;
}

}  // namespace shardkeep
