// Tells the parts of any Source apart as DeepSpeed needs them.
#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep::deepspeed {

inline constexpr std::string_view kMasterKey = "master";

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
};

// Notes what it leaves out. Throws Error (kInvalidArgument) if there are no weights, or it is not
// certain which of them the optimizer's state belongs to.
TrainingState FindTrainingState(const Source& source, const Context& context);

}  // namespace shardkeep::deepspeed
