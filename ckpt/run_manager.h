#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/load.h"
#include "ckpt/prune.h"
#include "ckpt/run_directory.h"
#include "ckpt/saver.h"

namespace shardkeep {

class RunTracker;
class StopSignals;

struct ResumeOptions {
  // The step to load, in place of the newest. If it does not load, no other is tried.
  std::optional<int64_t> step;
  // Paths that may lie in the run's directory and are not checkpoints to resume, such as the model
  // that the job starts from.
  std::vector<std::string> inputs;
};

struct Resumed {
  int64_t step = 0;
  LoadReport report;
  std::vector<int64_t> passed_over;  // Later steps that are unfinished or damaged, newest first.
  std::vector<int64_t> left_behind;  // Later steps that a save beyond `step` abandons, ascending.
  bool is_abandoned = false;         // If so, the job can save only into a new run.
};

// The checkpoints of one training run, in a run directory. The constructor and all methods but
// StepPath and ReleaseSignals are collective, and what holds for a Saver holds here.
class RunManager {
 public:
  // Creates nothing yet. Throws Error (kInvalidArgument) if `directory` is a URL, a file or a
  // checkpoint, or if the run's metrics were saved with the opposite of `retention.best`.
  explicit RunManager(std::string directory, const Context& context = {},
                      const Retention& retention = {});

  // Waits for the save in flight, and throws as the destructor of a Saver does.
  ~RunManager() noexcept(false);

  std::string StepPath(int64_t step) const;

  // The newest complete step, without reading its tensors. Empty if no save has finished.
  std::optional<int64_t> Latest() const;

  // These two wait for the save in flight. They pass over abandoned steps and those that did not
  // load, and throw Error (kIo) if a step is unreadable.
  //
  // The complete steps, in ascending order.
  std::vector<int64_t> Steps();
  // The complete step with the best metric, and of equal ones the earliest. Empty if none has one.
  std::optional<int64_t> BestStep();

  // Loads the newest step that is complete and whose bytes prove intact. Each one that it passes
  // over gets a note. Empty, with a note, only if no save of this run has ever finished; if some
  // have and none loads, it throws Error (kCorrupt). Whatever else goes wrong, such as names that
  // do not match or a lack of permission, is thrown, since an earlier step would not be the cure.
  // So is a step that was saved under another number than its name has, and a directory that has no
  // finished step but holds checkpoints under other names. Abandoned steps do not count.
  //
  // With `which.step` the job goes back to that step. Nothing changes on disk until its first save
  // beyond that step, which abandons the later steps that were there at the resume.
  std::optional<Resumed> Resume(StateDict& state, const LoadOptions& options = {},
                                const ResumeOptions& which = {});

  // The same for a state that depends on what is stored, as a fresh optimizer's does. `describe` is
  // called on all ranks for each step that is tried. If it throws, it must do so on all alike.
  using Describe = std::function<StateDict&(const SourcePtr& step)>;
  std::optional<Resumed> ResumeWith(const Describe& describe, const LoadOptions& options = {},
                                    const ResumeOptions& which = {});

  // The same, but the state is loaded from a lazy transform of the step, such as a cast.
  struct Request {
    StateDict* state = nullptr;
    SourcePtr source;
  };
  std::optional<Resumed> ResumeThrough(const std::function<Request(const SourcePtr& step)>& ask,
                                       const LoadOptions& options = {},
                                       const ResumeOptions& which = {});

  // As Saver::Prepare.
  void Prepare(const StateDict& state) { saver_.Prepare(state); }

  // Both save, and then prune as Prune does with `last_step`; a failure of that is only a note.
  // They replace the step that this manager has last saved or resumed, and later steps that it has
  // passed over or left behind, or that are abandoned. Any other checkpoint there is an error
  // without `overwrite`. So is a save below the step that the job has reached, or for a job that
  // did not resume below the run's newest step. If `overwrite` allows that for such a job's first
  // save, the save abandons the later steps. A first save beyond them is taken to continue the run.
  // A save without a metric that replaces the step which the job has reached keeps that step's.
  SaveReport Save(int64_t step, const StateDict& state, SaveOptions options = {});
  SaveHandle SaveAsync(int64_t step, const StateDict& state, SaveOptions options = {});

  // Keeps `step` from being pruned, in place of the step that an earlier call named. A job can so
  // hold on to a step that it knows to be good until a later one has proved good too.
  void Spare(std::optional<int64_t> step);

  // Abandons at once the steps after `step` that this manager has saved, as a job does that finds
  // them to be bad. Returns them. The job then has to resume before it saves again.
  std::vector<int64_t> AbandonAfter(int64_t step);

  // Returns once no save is in flight.
  void Wait() { saver_.Wait(); }

  // Returns true on all ranks once any has received SIGTERM or SIGUSR1, and from then on. The first
  // call begins to catch those signals, as StopSignals does; until then they end the process. It
  // costs one all-reduce of a word, and does not wait for the save in flight.
  bool ShouldStop();

  // Gives the signals back, as the destructor does. It is not collective.
  void ReleaseSignals();

 private:
  // Does what comes before every save, and returns the options to give the Saver.
  SaveOptions BeginSave(int64_t step, SaveOptions options);

  const Context context_;
  std::unique_ptr<RunTracker> tracker_;
  std::unique_ptr<StopSignals> stop_signals_;
  bool should_stop_ = false;
  Saver saver_;  // This is destroyed first, and waits for a save that still uses `tracker_`.
};

}  // namespace shardkeep
