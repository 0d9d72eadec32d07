#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/load.h"
#include "ckpt/prune.h"
#include "ckpt/saver.h"

namespace shardkeep {

struct Resumed {
  int64_t step = 0;
  LoadReport report;
  std::vector<int64_t> passed_over;  // Later steps that are unfinished or damaged, newest first.
};

// The checkpoints of one training run, in a run directory. The constructor and all methods but
// StepPath are collective, and what holds for a Saver holds here.
class RunManager {
 public:
  // Creates nothing yet. Throws Error (kInvalidArgument) if `directory` is a file or a checkpoint.
  explicit RunManager(std::string directory, const Context& context = {},
                      const Retention& retention = {});

  std::string StepPath(int64_t step) const;

  // The newest complete step, without reading its tensors. Empty if no save has finished.
  std::optional<int64_t> Latest() const;

  // Loads the newest step that is complete and whose bytes prove intact. Each one that it passes
  // over gets a note. Empty, with a note, only if no save of this run has ever finished; if some
  // have and none loads, it throws Error (kCorrupt). Whatever else goes wrong, such as names that
  // do not match or a lack of permission, is thrown, since an earlier step would not be the cure.
  // So is a step that was saved under another number than its name has.
  std::optional<Resumed> Resume(StateDict& state, const LoadOptions& options = {});

  // The same for a state that depends on what is stored, as a fresh optimizer's does. `describe` is
  // called on all ranks for each step that is tried. If it throws, it must do so on all alike.
  using Describe = std::function<StateDict&(const SourcePtr& step)>;
  std::optional<Resumed> ResumeWith(const Describe& describe, const LoadOptions& options = {});

  // The same, but the state is loaded from a lazy transform of the step, such as a cast.
  struct Request {
    StateDict* state = nullptr;
    SourcePtr source;
  };
  std::optional<Resumed> ResumeThrough(const std::function<Request(const SourcePtr& step)>& ask,
                                       const LoadOptions& options = {});

  // As Saver::Prepare.
  void Prepare(const StateDict& state) { saver_.Prepare(state); }

  // Both save, and then prune as Prune does with `last_step`; a failure of that is only a note.
  // They replace a step that this manager has saved, resumed or passed over. Any other checkpoint
  // there is an error without `overwrite`. So is a first save below the run's newest step, by a job
  // that did not resume. One that saves beyond that step is taken to continue the run.
  void Save(int64_t step, const StateDict& state, SaveOptions options = {});
  SaveHandle SaveAsync(int64_t step, const StateDict& state, AsyncSaveOptions options = {});

  // Returns once no save is in flight.
  void Wait() { saver_.Wait(); }

 private:
  std::optional<int64_t> Find(std::optional<int64_t> before,
                              std::vector<int64_t>& passed_over) const;
  // For a save without `overwrite`. Throws if a job that did not resume is behind the run.
  bool MayReplace(int64_t step) const;
  void AfterCommit(int64_t step);
  void WarnOfLaterStep(int64_t step, const Context& alone);

  const std::string directory_;
  const Context context_;
  const Retention retention_;
  int64_t step_at_start_ = -1;  // The newest complete one.
  // A save in flight has these three.
  std::set<int64_t> own_steps_;
  std::set<int64_t> damaged_steps_;  // They look complete, but did not load.
  bool has_warned_ = false;
  Saver saver_;  // Last, so that it waits for that save while they are still there.
};

}  // namespace shardkeep
