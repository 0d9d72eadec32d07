// Removes the old steps of a run directory.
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

// How many of a run's best steps stay, and which metric is the best. A field is empty if the job
// did not set it.
struct BestRule {
  std::optional<int64_t> keep_best;
  std::optional<Best> best;

  bool empty() const { return !keep_best && !best; }
};

// The metric of each step, by the step's number. It is empty for a step without one.
using StepMetricMap = std::map<int64_t, std::optional<double>>;

// Which of a run's complete steps stay.
struct Retention {
  int64_t keep_last = 0;   // The number of newest steps that stay. 0 keeps all steps.
  int64_t keep_every = 0;  // If this is not 0, each step that is a multiple of it stays too.
  // The `keep_best` steps with the best metrics stay too. `best` says which those are, and defaults
  // to the lowest. A run remembers both fields, so one that is left empty keeps the value that the
  // run's last job had.
  std::optional<int64_t> keep_best;
  std::optional<Best> best;

  BestRule best_rule() const { return {keep_best, best}; }
};

// Which of the steps that count towards `keep_last` must have all their bytes verified before older
// steps are removed.
enum class PruneCheck : uint8_t {
  kNone,
  kNewest,  // The newest step and the best one are verified, but only if a step is to be removed.
  kAll,
};

struct PruneOptions {
  // If this is true, Prune only reports what it would remove.
  bool dry_run = false;
  PruneCheck check = PruneCheck::kNewest;
  // The step that a job has just saved. Later steps are neither counted nor removed, so that they
  // cannot push it out. Its manifest is trusted to list the abandoned steps that have no marker.
  std::optional<int64_t> last_step;
  // Steps that are known to be damaged, although they look complete.
  std::vector<int64_t> damaged;
  // Whether to remove abandoned steps too, provided that the run has a complete step.
  bool remove_abandoned = false;
  // A step that is kept regardless of its age.
  std::optional<int64_t> spared;
  // A cache, which is borrowed. If it is set, it keeps the metrics of steps from one prune to the
  // next. No step is removed because of the cache alone.
  StepMetricMap* known_metrics = nullptr;
};

// What Prune did with one step.
struct PrunedStep {
  int64_t step = 0;
  std::string path;
  bool removed = false;
  std::string reason;       // A phrase that says why the step was removed or kept.
  int64_t freed_bytes = 0;  // The bytes that removing the step freed.
};

// Removes the steps of `run` that `retention` does not keep, and unfinished steps that are older
// than a complete one. Returns what became of each step, in ascending order. All ranks must call
// this together. Rank 0 does the work.
//
// A damaged step stays as long as it would if it were complete, but does not count towards
// `retention`. A step that is abandoned, or was saved under another number, stays and does not
// count.
//
// Prune removes only files that Shardkeep wrote. It never removes the last complete step, a step
// that is a symbolic link, or a step that a link in `run` points to. It first makes durable the
// steps that it relies on. If it is killed, each step is left either complete or unfinished. If a
// step cannot be removed, it still removes the others, and then throws. It throws Error
// (kInvalidArgument) if `retention` has a negative number, or has `keep_every` or `keep_best`
// without `keep_last`.
std::vector<PrunedStep> Prune(const std::string& run, const Retention& retention,
                              const Context& context = {}, const PruneOptions& options = {});

}  // namespace shardkeep
