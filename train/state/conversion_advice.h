// Adapts the converter's advice for the trainer, which opens checkpoints with the converter's code
// but has few of its options.
#pragma once

#include <span>
#include <vector>

#include "ckpt/base/error.h"

namespace shardkeep::train {

// Returns those of the converter's `remedies` that a user of the trainer can follow. A remedy that
// selects, renames, translates or casts tensors becomes advice to convert the checkpoint first,
// with the options `also` added. A remedy that only gives a configuration is kept if `takes_config`
// is set. All others are left out, since they would not lead to a model that can be trained.
std::vector<Remedy> ForTrainer(std::span<const Remedy> remedies, bool takes_config = false,
                               std::span<const OptionChange> also = {});

}  // namespace shardkeep::train
