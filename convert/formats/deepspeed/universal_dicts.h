// Builds the dicts that a universal checkpoint pickles. Each tensor in them is a Reference with an
// index into the source's tensors.
#pragma once

#include <cstdint>
#include <set>
#include <string>

#include "convert/formats/deepspeed/training_state.h"

namespace shardkeep::deepspeed {

struct UniversalDicts {
  int64_t global_steps = 0;
  Value model;  // The model file that ZeRO stages 1 and 2 load, and that Shardkeep reads.
  // The model file that ZeRO stage 3 loads. It lacks the weights that no loader reads from it.
  Value stage3_model;
  Value optimizer;
};

// Returns the dicts for `state`, which was found in `source`. `is_fresh` says that the source had
// no optimizer state, so that some tensors that `state` treats as parameters may be buffers.
UniversalDicts MakeUniversalDicts(const Source& source, const TrainingState& state, bool is_fresh,
                                  const Context& context);

// Returns `step` in the form that the optimizer of `state` keeps it in. ZeRO stage 3 gives one
// stored count to all sub-groups, so a tensor in place of an integer would advance once for each.
Value StepValue(const TrainingState& state, double step);

// Returns the classes that DeepSpeed needs to unpickle as themselves, for PickleOptions::trusted.
const std::set<std::string>& TrustedClasses();

}  // namespace shardkeep::deepspeed
