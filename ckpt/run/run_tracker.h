// The bookkeeping of a RunManager: which step the job has reached, and what its next save may
// replace or must abandon.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "ckpt/run/run_memory.h"
#include "ckpt/run_manager.h"

namespace shardkeep {

// The constructor and all public methods except StepPath and AfterCommit are collective. A method
// without a comment does what the RunManager's of the same name does. While a save is in flight,
// the caller's thread may call only StepPath and Latest.
class RunTracker {
 public:
  using Ask = std::function<RunManager::Request(const SourcePtr& step)>;

  RunTracker(std::string directory, Context context, const Retention& retention);

  std::string StepPath(int64_t step) const;
  std::optional<int64_t> Latest() const;
  std::vector<int64_t> Steps();
  std::optional<int64_t> BestStep();
  std::optional<Resumed> ResumeThrough(const Ask& ask, const LoadOptions& options,
                                       const ResumeOptions& which);
  void Spare(std::optional<int64_t> step);
  std::vector<int64_t> AbandonAfter(int64_t step);

  // Throws if the job must not save `step`. Otherwise completes the `overwrite` and `extensions` of
  // that save, and returns the saves that it abandons.
  SavedSteps BeforeSave(int64_t step, bool& overwrite, Attributes& extensions);

  // Records that `step` is committed, marks the `abandoned` saves, and prunes. Every rank calls it,
  // but it does not talk to other ranks, so the thread of an asynchronous save may call it.
  void AfterCommit(int64_t step, const SavedSteps& abandoned);

 private:
  // Returns the newest complete step below `before`, and sets `passed_over` to the newer ones that
  // could not be used. This call is collective.
  std::optional<int64_t> Find(std::optional<int64_t> before,
                              std::vector<int64_t>& passed_over) const;
  std::optional<Resumed> LoadNewest(const Ask& ask, const LoadOptions& options);
  Resumed LoadStep(int64_t step, const Ask& ask, const LoadOptions& options);
  // Learns which steps lie beyond the one that has been loaded, and adds them to `resumed`.
  // `is_chosen` says whether the user asked for that step by its number.
  void GoOnFrom(Resumed& resumed, bool is_chosen);
  // Returns the complete steps that have not failed to load. Only rank 0 calls it.
  std::vector<StepInfo> UsableSteps() const;
  // Returns whether a save that abandons `abandoned` may replace `step` without `overwrite`. This
  // call is collective.
  bool MayReplace(int64_t step, const SavedSteps& abandoned) const;
  void PruneUpTo(int64_t step);
  void WarnOfLaterStep(int64_t step, const std::vector<int64_t>& steps);

  const std::string directory_;
  const Context context_;
  const Retention retention_;
  // The job's rule for the best steps, completed by what the run remembers. Only rank 0 has it, and
  // each save records it.
  BestRule best_rule_;
  mutable RunMemory memory_;    // Only rank 0 uses the memory.
  int64_t step_at_start_ = -1;  // The newest complete step when the job started, or -1.

  // The thread of a save in flight changes the fields from here on.
  std::optional<int64_t> reached_;  // The step that was resumed, or the highest saved since.
  bool is_on_abandoned_step_ = false;
  SavedSteps left_behind_;  // The saves that the first save beyond `reached_` abandons.
  // Abandoned saves without a marker, which each manifest has to list. Only rank 0 keeps this up to
  // date.
  SavedSteps unmarked_;
  std::set<int64_t> saved_steps_;  // The steps that this job has saved.
  // The steps that the last resume passed over, and that have not been saved since.
  std::set<int64_t> passed_over_;
  std::set<int64_t> abandoned_steps_;  // The steps that are known to be abandoned.
  std::set<int64_t> damaged_steps_;    // The steps that look complete, but did not load.
  std::optional<int64_t> spared_;
  StepMetricMap known_metrics_;
  bool has_warned_ = false;
};

}  // namespace shardkeep
