// The pickled dicts of a universal checkpoint. A tensor in them is a Reference into the source.
#pragma once

#include <cstdint>
#include <set>
#include <string>

#include "convert/formats/deepspeed/training_state.h"

namespace shardkeep::deepspeed {

struct UniversalDicts {
  int64_t global_steps = 0;
  Value model;         // Which stages 1 and 2 load, and Shardkeep too.
  Value stage3_model;  // The same under another name, without the weights that no loader reads.
  Value optimizer;
};

// `is_fresh` says that the optimizer's state is made up, so that its parameters may be buffers.
UniversalDicts MakeUniversalDicts(const Source& source, const TrainingState& state, bool is_fresh,
                                  const Context& context);

// Returns a step count in the form that the optimizer of `state` keeps it in. Stage 3 gives one
// stored count to all sub-groups, so a tensor in place of an integer would advance once for each.
Value StepValue(const TrainingState& state, double step);

// Those that DeepSpeed must find as themselves. See PickleOptions.
const std::set<std::string>& TrustedClasses();

}  // namespace shardkeep::deepspeed
