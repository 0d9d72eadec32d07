// What a job has to know about the steps that lie beyond the one from which it continues.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "ckpt/context.h"
#include "ckpt/run/abandoned_steps.h"

namespace shardkeep {

struct RunSurvey {
  // The step from which the job continues, or -1 if there is none.
  int64_t start = -1;
  // The finished steps after `start`, intact or damaged, that are not abandoned yet.
  SavedSteps later;
  // The steps from `start` on that are abandoned.
  std::set<int64_t> abandoned;
  // The abandoned saves, at any step, for which only a manifest says so.
  SavedSteps unmarked;
};

// Surveys the run from `start` on, or else from its newest complete step. With `start`, throws
// Error (kIo) if a later step cannot be judged, since a save could not abandon it. All ranks must
// call this together.
RunSurvey SurveyRun(const std::string& run, std::optional<int64_t> start, const Context& context,
                    RunMemory& memory);

}  // namespace shardkeep
