#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ckpt/context.h"

namespace shardkeep {

// Whether the lowest metric is the best, or the highest.
enum class Best : uint8_t { kMin, kMax };

// What a job has said about the best steps. A field is empty if nothing was said about it.
struct BestRule {
  std::optional<int64_t> keep_best;
  std::optional<Best> best;

  bool empty() const { return !keep_best && !best; }
};

// Steps with their metrics, if they have one.
using StepMetricMap = std::map<int64_t, std::optional<double>>;

// Which of a run's complete steps stay.
struct Retention {
  int64_t keep_last = 0;   // The newest so many. 0 keeps all.
  int64_t keep_every = 0;  // If set, also each step that is a multiple of this.
  // Also so many steps with the best metrics, which are the lowest by default. A run remembers
  // these two, and what is left empty here is as its last job had it.
  std::optional<int64_t> keep_best;
  std::optional<Best> best;

  BestRule best_rule() const { return {keep_best, best}; }
};

// Which of the steps that count towards `keep_last` must first have all their bytes checked.
enum class PruneCheck : uint8_t {
  kNone,
  kNewest,  // One, and only if something is to be removed.
  kAll,
};

struct PruneOptions {
  bool dry_run = false;
  PruneCheck check = PruneCheck::kNewest;
  // The step that a job has just saved. Later steps are neither counted nor removed, so that they
  // cannot push it out. Its manifest is trusted to list the abandoned steps that have no marker.
  std::optional<int64_t> last_step;
  // Steps that are known to be damaged, although they look complete.
  std::vector<int64_t> damaged;
  // Remove the abandoned steps too, provided that the run has a complete one.
  bool remove_abandoned = false;
  // A step that stays whatever its age.
  std::optional<int64_t> spared;
  // Borrowed. If set, it remembers from one prune to the next the metrics of steps that stay
  // anyway. No step is removed on its word alone.
  StepMetricMap* known_metrics = nullptr;
};

struct PrunedStep {
  int64_t step = 0;
  std::string path;
  bool removed = false;
  std::string reason;       // Why it went or stayed, as a phrase.
  int64_t freed_bytes = 0;  // If it was removed.
};

// Collective; rank 0 does the work. Removes the steps that `retention` lets go, and unfinished ones
// older than a complete one. A damaged step stays as long as it would if it were complete, but does
// not count. One that is abandoned, or was saved under another number, stays and does not count.
// Returns what became of each step, in ascending order.
//
// It removes only files that Shardkeep wrote, and never the last complete step, a step that is a
// symbolic link, or one that a link in `run` points to. The steps that it relies on are made
// durable first. Killed at any moment, it leaves each step complete or unfinished. If a step cannot
// be removed, the others still are, and then it throws.
std::vector<PrunedStep> Prune(const std::string& run, const Retention& retention,
                              const Context& context = {}, const PruneOptions& options = {});

}  // namespace shardkeep
