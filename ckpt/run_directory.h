// A run directory holds one native checkpoint per saved step, as "step-<8 digits>/".
#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "ckpt/prune.h"

namespace shardkeep {

// One save at one step of a run. The next save at that step has another id.
struct SavedStep {
  int64_t step = 0;
  uint64_t save_id = 0;

  auto operator<=>(const SavedStep&) const = default;
};

using SavedSteps = std::set<SavedStep>;

// Judged by contents alone, never by file times. Only Verify finds damage inside a shard.
enum class StepState : uint8_t {
  kComplete,    // Its manifest is valid, and all its shards are there at their sizes.
  kUnfinished,  // A save or a removal is under way, or was killed.
  kDamaged,     // A file is missing or cut off, or the manifest is not valid.
  kUnreadable,  // It could not be judged: no permission, a failing disk or a later format.
  kForeign,     // None of what is there is Shardkeep's.
  kAbandoned,   // A job went back to an earlier step, and on from there. It may be damaged too.
};

std::string_view StepStateName(StepState state);  // "complete"

struct StepInfo {
  int64_t step = 0;
  std::string path;
  StepState state = StepState::kComplete;
  std::string problem;     // A sentence, unless the step is complete.
  int64_t size_bytes = 0;  // Of the checkpoint's files.
  // Pending files, and shards that belong to no checkpoint.
  std::vector<StoredFile> leftovers;
  // The step that it was saved as, if a RunManager saved it.
  std::optional<int64_t> stored_step;
  // The id of its save. If the manifest is lost, the ids that its shards have.
  std::set<uint64_t> save_ids;
  SavedSteps abandons;  // The saves that its manifest lists as abandoned.
  std::optional<double> metric;
  BestRule best_rule;  // The job that saved the step had this rule.

  bool is_misnumbered() const { return stored_step.value_or(step) != step; }
};

// The steps that have a directory in `run`, complete or not, in ascending order.
std::vector<int64_t> ListSteps(FileSystem& fs, const std::string& run);

// Throws Error (kInvalidArgument) if `run` is a URL, a file or a single checkpoint. It need not
// exist.
void CheckRunDirectory(FileSystem& fs, const std::string& run);

// Empty if the step is not there. Safe beside saves and pruning: a step that they change meanwhile
// is not taken for a damaged one.
std::optional<StepInfo> InspectStep(FileSystem& fs, const std::string& run, int64_t step);

// All steps, in ascending order. Throws Error (kNotFound) if there is no such directory.
std::vector<StepInfo> InspectRun(FileSystem& fs, const std::string& run);

// What the run's jobs have said about its best steps, by the newest step that a job has saved.
BestRule BestRuleOfRun(FileSystem& fs, const std::string& run);

// Follows a run that another process writes. It is not collective, and serves one thread at a time.
//
// It returns each complete step once: first those that are there, and then each as it commits. A
// number comes again if it is saved again, and numbers fall if the job goes back. A step that is
// pruned or abandoned before its turn is passed over. A look at the run lists it and asks for the
// status of each manifest, and reads only the manifests that are new.
class StepWatcher {
 public:
  // `run` need not exist yet. Steps up to `after` are passed over if they are there already.
  // Throws Error (kInvalidArgument) if `run` is a URL, a file or a checkpoint.
  explicit StepWatcher(std::string run, Context context = {},
                       std::optional<int64_t> after = std::nullopt);
  StepWatcher(StepWatcher&&) noexcept;
  StepWatcher& operator=(StepWatcher&&) noexcept;
  ~StepWatcher();

  // Returns the next step, or nothing if none has come within `timeout`. While it waits it calls
  // Context::progress with zeros, which can end the wait by throwing.
  std::optional<int64_t> Next(Timeout timeout = Timeout::max());

 private:
  class Engine;
  std::unique_ptr<Engine> engine_;
};

}  // namespace shardkeep
