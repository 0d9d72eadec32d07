// What a configuration means for one model. All throw Error (kInvalidArgument) where the two do not
// fit, with the nearest value that would.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "train/config/config.h"
#include "train/strategy/strategy.h"

namespace shardkeep::train {

// `wanted`, or for 0 the model's context up to 1,024 tokens. `origin` names the option.
int64_t FitLength(int64_t wanted, const Architecture& architecture, const std::string& origin);

// Refuses the keys of other tasks. Returns the token budget of a pack, or 0 if the task's samples
// are not packed.
int64_t FitTask(const Config& config, const Task& task, int64_t seq_len);

StrategyOptions FitStrategy(const Config& config, const Architecture& architecture, int64_t seq_len,
                            int ranks);

// The decay of each weight: that of the first group with a pattern for it; failing that, the
// optimizer's for a matrix, and none for a bias or a norm.
std::map<std::string, float> DecayByName(const Config& config, const ModelSchema& schema);

}  // namespace shardkeep::train
