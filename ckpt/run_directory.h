// A run directory holds one native checkpoint per saved step, as "step-<8 digits>/".
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/format/file_names.h"

namespace shardkeep {

// The steps that have a directory in `run`, complete or not, in ascending order.
std::vector<int64_t> ListSteps(FileSystem& fs, const std::string& run);

// Collective. The paths of the steps, intact or not, in ascending order. Those whose saves have not
// finished are left out, with a note.
std::vector<std::string> ListStepPaths(const std::string& run, const Context& context);

// The path of the newest step whose manifest is valid and whose shards are all there at their
// sizes. Each newer one gets a note. If no step is complete it throws Error: kNotFound if no save
// has finished, and otherwise kCorrupt.
std::string LatestCompleteStep(const std::string& run, const Context& context);

}  // namespace shardkeep
