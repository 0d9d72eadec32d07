// Saves, resumes and prunes the steps of one training run.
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

// What a resume has loaded.
struct Resumed {
  int64_t step = 0;
  LoadReport report;
  // The later steps that were skipped as unfinished or damaged, newest first.
  std::vector<int64_t> passed_over;
  // The later steps that a save beyond `step` will abandon, in ascending order.
  std::vector<int64_t> left_behind;
  // Whether `step` itself is abandoned. The job can then save only into a new run.
  bool is_abandoned = false;
};

// Manages the checkpoints of one training run, in a run directory. The constructor and all methods
// except StepPath and ReleaseSignals are collective. Saves go through a Saver, so its rules on
// threads and errors apply here too.
class RunManager {
 public:
  // Opens the run in `directory`, which is not created before the first save. Throws Error
  // (kInvalidArgument) if `directory` is a URL, a file or a checkpoint, or if the run's metrics
  // were saved with the opposite of `retention.best`.
  explicit RunManager(std::string directory, const Context& context = {},
                      const Retention& retention = {});

  // Waits for the save in flight, and throws as the destructor of a Saver does.
  ~RunManager() noexcept(false);

  // Returns the path of `step`, whether or not it has been saved.
  std::string StepPath(int64_t step) const;

  // Returns the newest complete step, without reading its tensors, or nothing if no save has
  // finished. Throws Error (kCorrupt) if saves have finished but none is complete, and also throws
  // if a newer step is unreadable or the step was saved under another number.
  std::optional<int64_t> Latest() const;

  // Returns the complete steps in ascending order, after waiting for the save in flight. It leaves
  // out abandoned steps and those that failed to load. Throws Error (kIo) if a step is unreadable.
  std::vector<int64_t> Steps();
  // Returns the one of Steps() that has the best metric, or the earliest of several that tie.
  // Returns nothing if no step has a metric. It waits and throws as Steps does.
  std::optional<int64_t> BestStep();

  // Loads into `state` the newest step that is complete and whose bytes prove intact. It reports
  // each newer step that it skips, and ignores abandoned steps. Returns nothing, with a note, only
  // if no save of this run has ever finished.
  //
  // Throws Error (kCorrupt) if some saves have finished and none loads. Any other failure, such as
  // names that do not match or a lack of permission, is thrown at once, since an earlier step would
  // not cure it. It also throws for a step that was saved under another number than its name has,
  // and for a directory that has no finished step but holds checkpoints under other names.
  //
  // With `which.step` the job goes back to that step. Nothing changes on disk until the job's first
  // save beyond that step, which abandons the later steps that were there at the resume.
  std::optional<Resumed> Resume(StateDict& state, const LoadOptions& options = {},
                                const ResumeOptions& which = {});

  // ResumeWith works as Resume does, for a state that depends on what is stored, as that of a fresh
  // optimizer does. It calls `describe` on all ranks for each step that it tries. If `describe`
  // throws, it must throw the same on all ranks.
  using Describe = std::function<StateDict&(const SourcePtr& step)>;
  std::optional<Resumed> ResumeWith(const Describe& describe, const LoadOptions& options = {},
                                    const ResumeOptions& which = {});

  // ResumeThrough works as ResumeWith does, but `ask` also returns the source to load from. That
  // may be a lazy transform of the step, such as a cast.
  struct Request {
    StateDict* state = nullptr;
    SourcePtr source;
  };
  std::optional<Resumed> ResumeThrough(const std::function<Request(const SourcePtr& step)>& ask,
                                       const LoadOptions& options = {},
                                       const ResumeOptions& which = {});

  // Plans for saves of `state` and allocates the snapshot, as Saver::Prepare does.
  void Prepare(const StateDict& state) { saver_.Prepare(state); }
  // Takes over what `other` has prepared, as Saver::TakePreparation does.
  void TakePreparation(Saver& other) { saver_.TakePreparation(other); }

  // Save and SaveAsync save `state` as `step`, and then prune the steps up to it. A failure of the
  // pruning is only a warning.
  //
  // They replace the step that this manager has last saved or resumed, and later steps that it has
  // passed over or left behind, or that are abandoned. If a save without a metric replaces the step
  // that the job has reached, it keeps that step's metric.
  //
  // Without `options.overwrite` they throw Error (kAlreadyExists) if any other checkpoint is at
  // `step`, or if `step` is below the one that the job has reached, or below the run's newest step
  // in a job that did not resume. If `overwrite` allows the last of these for a job's first save,
  // that save abandons the later steps. A first save beyond the newest step continues the run.
  SaveReport Save(int64_t step, const StateDict& state, SaveOptions options = {});
  SaveHandle SaveAsync(int64_t step, const StateDict& state, SaveOptions options = {});

  // Keeps `step` from being pruned, in place of the step that an earlier call named. This lets a
  // job keep a step that it knows to be good, until a later one has proved good too.
  void Spare(std::optional<int64_t> step);

  // Abandons at once the steps after `step` that this manager has saved, for a job that finds them
  // to be bad, and returns them. The job then has to resume before it saves again.
  std::vector<int64_t> AbandonAfter(int64_t step);

  // Returns once no save is in flight. It throws as Saver::Wait does.
  void Wait() { saver_.Wait(); }

  // Returns true on all ranks once any has received SIGTERM or SIGUSR1, and from then on. The first
  // call begins to catch those signals, which until then end the process. A handler that the
  // program has set still runs. It costs one all-reduce of a word, and does not wait for the save
  // in flight.
  bool ShouldStop();

  // Stops catching the signals of ShouldStop, as the destructor does. This call is not collective.
  void ReleaseSignals();

 private:
  // Does what comes before every save, and returns the options to give the Saver.
  SaveOptions BeginSave(int64_t step, SaveOptions options);

  const Context context_;
  std::unique_ptr<RunTracker> tracker_;
  std::unique_ptr<StopSignals> stop_signals_;
  bool should_stop_ = false;
  Saver saver_;  // The saver is destroyed first, and waits for a save that still uses `tracker_`.
};

}  // namespace shardkeep
