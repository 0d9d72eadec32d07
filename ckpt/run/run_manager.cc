#include "ckpt/run_manager.h"

#include <utility>

#include "ckpt/base/stopwatch.h"
#include "ckpt/run/run_tracker.h"
#include "ckpt/run/stop_signals.h"

namespace shardkeep {

RunManager::RunManager(std::string directory, const Context& context, const Retention& retention)
    : context_(context),
      tracker_(std::make_unique<RunTracker>(std::move(directory), context, retention)),
      saver_(context) {}

RunManager::~RunManager() noexcept(false) = default;

std::string RunManager::StepPath(int64_t step) const { return tracker_->StepPath(step); }

std::optional<int64_t> RunManager::Latest() const { return tracker_->Latest(); }

std::vector<int64_t> RunManager::Steps() {
  Wait();
  return tracker_->Steps();
}

std::optional<int64_t> RunManager::BestStep() {
  Wait();
  return tracker_->BestStep();
}

std::optional<Resumed> RunManager::Resume(StateDict& state, const LoadOptions& options,
                                          const ResumeOptions& which) {
  return ResumeWith([&](const SourcePtr&) -> StateDict& { return state; }, options, which);
}

std::optional<Resumed> RunManager::ResumeWith(const Describe& describe, const LoadOptions& options,
                                              const ResumeOptions& which) {
  return ResumeThrough([&](const SourcePtr& step) { return Request{&describe(step), step}; },
                       options, which);
}

std::optional<Resumed> RunManager::ResumeThrough(
    const std::function<Request(const SourcePtr& step)>& ask, const LoadOptions& options,
    const ResumeOptions& which) {
  Wait();
  return tracker_->ResumeThrough(ask, options, which);
}

SaveOptions RunManager::BeginSave(int64_t step, SaveOptions options) {
  const Stopwatch stopwatch;
  Wait();
  StepPath(step);  // StepPath throws for a negative step.
  const SavedSteps abandoned = tracker_->BeforeSave(step, options.overwrite, options.extensions);
  options.step = step;
  options.after_commit = [this, step, abandoned, then = std::move(options.after_commit)] {
    tracker_->AfterCommit(step, abandoned);
    if (then) then();
  };
  options.earlier_seconds += stopwatch.seconds();
  return options;
}

SaveReport RunManager::Save(int64_t step, const StateDict& state, SaveOptions options) {
  options = BeginSave(step, std::move(options));
  return saver_.Save(state, StepPath(step), options);
}

SaveHandle RunManager::SaveAsync(int64_t step, const StateDict& state, SaveOptions options) {
  options = BeginSave(step, std::move(options));
  return saver_.SaveAsync(state, StepPath(step), options);
}

void RunManager::Spare(std::optional<int64_t> step) {
  Wait();
  tracker_->Spare(step);
}

std::vector<int64_t> RunManager::AbandonAfter(int64_t step) {
  Wait();
  return tracker_->AbandonAfter(step);
}

bool RunManager::ShouldStop() {
  if (!stop_signals_) stop_signals_ = std::make_unique<StopSignals>();
  uint64_t wanted = stop_signals_->Received() || should_stop_ ? 1 : 0;
  context_.group().AllReduce({&wanted, 1}, Reduction::kOr);
  should_stop_ = wanted != 0;
  if (should_stop_) stop_signals_->MarkHandled();
  return should_stop_;
}

void RunManager::ReleaseSignals() { stop_signals_.reset(); }

}  // namespace shardkeep
