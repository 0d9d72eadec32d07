// Tells the parts of any Source apart as DeepSpeed needs them.
#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep::deepspeed {

struct TrainingState {
  // What the optimizer keeps for one parameter.
  struct Optimized {
    std::map<std::string, size_t> tensors;  // Such as "master" and "exp_avg", of its shape.
    Value step;
  };

  std::string prefix;                     // Of the weights in the source.
  std::map<std::string, size_t> weights;  // Parameters and buffers, by the model's own names.
  std::map<std::string, Optimized> optimized;
  Value::Items groups;              // Dicts of hyperparameters, whose "params" are names.
  Value::Entries wrapper;           // The loss scaler and the like.
  std::vector<std::string> others;  // The names of the tensors and objects that are none of these.
  // The optimizer counts its steps in an integer, as the fused ones do, and not in a tensor.
  bool has_integer_step = false;
};

// Throws Error (kInvalidArgument) if there are no weights, or if it is not certain which of them
// the optimizer's state belongs to, and Error (kUnsupported) for state that DeepSpeed could not
// load.
TrainingState FindTrainingState(const Source& source, const Context& context);

}  // namespace shardkeep::deepspeed
