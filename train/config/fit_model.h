// Checks a run's configuration against its model, and derives the settings that depend on both.
// Each function throws Error (kInvalidArgument) if the two do not fit, and where it can, names the
// nearest value that would.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "train/config/config.h"
#include "train/strategy/strategy.h"

namespace shardkeep::train {

// Returns the sequence length to use: `wanted`, or if that is 0, the model's context length up to
// 1,024 tokens. `origin` is the option's name in messages.
int64_t FitLength(int64_t wanted, const Architecture& architecture, const std::string& origin);

// Returns the token budget of a pack, or 0 if the samples of `task` are not packed. Throws Error if
// `config` sets a key that only another task uses.
int64_t FitTask(const Config& config, const Task& task, int64_t seq_len);

// Returns the parallel layout and the bucket settings for a job of `ranks` ranks.
StrategyOptions FitStrategy(const Config& config, const Architecture& architecture, int64_t seq_len,
                            int ranks);

// Returns the weight decay of each weight, by its name. A weight takes the decay of the first group
// with a pattern that matches it. If no group matches, a matrix takes the optimizer's decay, and a
// bias or a norm has none. Throws Error if a pattern matches no weight.
std::map<std::string, float> DecayByName(const Config& config, const ModelSchema& schema);

}  // namespace shardkeep::train
