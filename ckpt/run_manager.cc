#include "ckpt/run_manager.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "ckpt/base/archive.h"
#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/io/path.h"
#include "ckpt/loader.h"
#include "ckpt/open.h"
#include "ckpt/run_directory.h"
#include "ckpt/same_checkpoint.h"

namespace shardkeep {
namespace {

constexpr int64_t kNoStep = -1;
// How often a resume starts again because another job replaced the step under it.
constexpr int kMostRestarts = 5;

// Without strict loading, a step that failed half-way may have written tensors that an earlier one
// does not hold.
void RequireAllRewritten(const std::vector<std::string>& untouched, const LoadReport& report,
                         const std::string& path) {
  std::vector<std::string> spoiled;
  std::ranges::set_difference(report.missing, untouched, std::back_inserter(spoiled));
  if (spoiled.empty()) return;
  Fail(ErrorKind::kNotFound,
       "{}: this step lacks {}, which the attempt at a later step may have written in part. Move "
       "that step away, and start again.",
       path, QuotedList(spoiled));
}

// Of those after `after` that are not `damaged`, or kNoStep. It gives no notes.
int64_t NewestCompleteStep(FileSystem& fs, const std::string& run, int64_t after,
                           const std::set<int64_t>& damaged) {
  const std::vector<int64_t> steps = ListSteps(fs, run);
  for (const int64_t step : std::views::reverse(steps)) {
    if (step <= after || damaged.contains(step)) continue;
    const std::optional<StepInfo> info = InspectStep(fs, run, step);
    if (info && info->state == StepState::kComplete) return step;
  }
  return kNoStep;
}

}  // namespace

RunManager::RunManager(std::string directory, const Context& context, const Retention& retention)
    : directory_(std::move(directory)), context_(context), retention_(retention), saver_(context) {
  const Group group = context_.group();
  RequireSamePath(directory_, group);
  const std::string newest = group.OnRoot([&] {
    CheckRetention(retention_);
    CheckRunDirectory(context_.fs(), directory_);
    return Encode(NewestCompleteStep(context_.fs(), directory_, kNoStep, {}));
  });
  Decode(newest, step_at_start_);
}

std::string RunManager::StepPath(int64_t step) const {
  if (step < 0) {
    Fail(ErrorKind::kInvalidArgument, "{}: the step is {}, but steps count from 0.", directory_,
         step);
  }
  return JoinPath(directory_, StepName(step));
}

std::optional<int64_t> RunManager::Find(std::optional<int64_t> before,
                                        std::vector<int64_t>& passed_over) const {
  const std::string answer = context_.group().OnRoot([&] {
    const StepSearch search = FindCompleteStep(directory_, context_, before);
    const std::optional<StepInfo>& found = search.found;
    if (found && found->is_misnumbered()) {
      Fail(ErrorKind::kInvalidArgument,
           "{}: this was saved as step {}. Rename it to {}, or move it out of the run.",
           found->path, *found->stored_step, StepName(*found->stored_step));
    }
    return Encode(found ? found->step : kNoStep, search.passed_over);
  });
  int64_t step = kNoStep;
  Decode(answer, step, passed_over);
  return step == kNoStep ? std::nullopt : std::optional(step);
}

std::optional<int64_t> RunManager::Latest() const {
  std::vector<int64_t> passed_over;
  return Find(std::nullopt, passed_over);
}

std::optional<Resumed> RunManager::Resume(StateDict& state, const LoadOptions& options) {
  return ResumeWith([&](const SourcePtr&) -> StateDict& { return state; }, options);
}

std::optional<Resumed> RunManager::ResumeWith(const Describe& describe,
                                              const LoadOptions& options) {
  return ResumeThrough([&](const SourcePtr& step) { return Request{&describe(step), step}; },
                       options);
}

std::optional<Resumed> RunManager::ResumeThrough(
    const std::function<Request(const SourcePtr&)>& ask, const LoadOptions& options) {
  Wait();
  std::set<int64_t, std::greater<>> passed_over;
  std::optional<int64_t> before;
  std::optional<std::vector<std::string>> untouched;  // By the attempts that have failed.
  for (int restarts = 0;;) {
    std::vector<int64_t> incomplete;
    const std::optional<int64_t> step = Find(before, incomplete);
    passed_over.insert(incomplete.begin(), incomplete.end());
    if (!step && (before || restarts > 0)) {
      Fail(ErrorKind::kCorrupt, "{}: no step of this run could be loaded. Restore one from a copy.",
           directory_);
    }
    if (!step) {
      step_at_start_ = kNoStep;
      context_.Note(fmt::format(
          "{}: no save has finished here, so the run starts from the beginning.", directory_));
      return std::nullopt;
    }

    const std::string path = StepPath(*step);
    SourcePtr source;
    try {
      source = OpenCheckpoint(path, context_);
      const Request request = ask(source);
      Loader loader(*request.state, *request.source, context_, options);
      if (untouched) RequireAllRewritten(*untouched, loader.report(), path);
      untouched = loader.report().missing;
      loader.Read();
      own_steps_.insert(*step);
      own_steps_.insert(passed_over.begin(), passed_over.end());
      if (!passed_over.empty()) {
        context_.Note(fmt::format("warning: resumed from {}, which is not the newest step.", path));
      }
      return Resumed{*step, loader.report(), {passed_over.begin(), passed_over.end()}};
    } catch (const Error& error) {
      const bool is_damage = error.kind() == ErrorKind::kCorrupt;
      // It was complete a moment ago, so if it does not open it has changed since.
      const bool has_changed = error.kind() == ErrorKind::kReplaced ||
                               (!source && (is_damage || error.kind() == ErrorKind::kNotFound));
      if (has_changed && ++restarts <= kMostRestarts) continue;
      if (!is_damage) throw;
      context_.Note(fmt::format("passed over {}: it is damaged. {}", path, error.what()));
      damaged_steps_.insert(*step);
      passed_over.insert(*step);
      before = step;
    }
  }
}

bool RunManager::MayReplace(int64_t step) const {
  if (!own_steps_.empty() || step < 0 || step >= step_at_start_) return own_steps_.contains(step);
  Fail(ErrorKind::kAlreadyExists,
       "{}: the run has reached step {}, but this job did not resume it and saves step {}. Resume "
       "first, choose another directory, or ask to overwrite.",
       directory_, step_at_start_, step);
}

void RunManager::Save(int64_t step, const StateDict& state, SaveOptions options) {
  Wait();
  options.overwrite = options.overwrite || MayReplace(step);
  options.step = step;
  saver_.Save(state, StepPath(step), options);
  context_.group().OnAll([&] { AfterCommit(step); });
}

SaveHandle RunManager::SaveAsync(int64_t step, const StateDict& state, AsyncSaveOptions options) {
  Wait();
  options.overwrite = options.overwrite || MayReplace(step);
  options.step = step;
  options.after_commit = [this, step, then = std::move(options.after_commit)] {
    AfterCommit(step);
    if (then) then();
  };
  return saver_.SaveAsync(state, StepPath(step), options);
}

void RunManager::AfterCommit(int64_t step) {
  own_steps_.insert(step);
  damaged_steps_.erase(step);
  if (context_.group().rank() != 0) return;
  Context alone = context_;
  alone.communicator = nullptr;
  try {
    WarnOfLaterStep(step, alone);
    Prune(directory_, retention_, alone,
          {.check = PruneCheck::kNone,
           .last_step = step,
           .damaged = {damaged_steps_.begin(), damaged_steps_.end()}});
  } catch (const Error& error) {
    // The job can go on, and the next save tries again.
    alone.Note(fmt::format("warning: step {} is saved, but old steps could not be removed: {}",
                           step, error.what()));
  }
}

void RunManager::WarnOfLaterStep(int64_t step, const Context& alone) {
  if (has_warned_) return;
  const int64_t later = NewestCompleteStep(alone.fs(), directory_, step, damaged_steps_);
  if (later == kNoStep) return;
  alone.Note(fmt::format(
      "warning: step {} is saved, but a resume would take {}. If this job is to replace that one, "
      "move the later steps away.",
      step, StepPath(later)));
  has_warned_ = true;
}

}  // namespace shardkeep
