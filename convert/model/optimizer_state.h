// An optimizer's state, however the checkpoint names it. This is a part of ModelView.
#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "convert/model/model_weights.h"
#include "convert/model/state_entries.h"

namespace shardkeep {

// Each framework has its own keys for these two. OptimizerState has them under these.
inline constexpr std::string_view kMasterStateKey = "master";
inline constexpr std::string_view kRemainderStateKey = "remainder";

struct OptimizerState {
  // By the weight's own name, and then by a key such as "exp_avg" or "step": the name of a tensor
  // or an object. A parameter that is none of the weights stands under the optimizer's name for it.
  std::map<std::string, std::map<std::string, std::string>> parameters;
  // The name of the step count of all parameters.
  std::optional<std::string> step;
  // Dicts of hyperparameters, whose "params" are names as in `parameters`.
  Value::Items groups;
  // By key, the names of the optimizer's further objects, such as its loss scaler.
  std::map<std::string, std::string> settings;
  // The names of all else that is the optimizer's, such as flat buckets.
  std::vector<std::string> unknown;
};

// Does the work of ModelView::Optimizer.
OptimizerState GatherOptimizerState(const Source& source, const StateEntries& entries,
                                    const ModelWeights& weights,
                                    const std::vector<size_t>& usual_order, const Context& context);

}  // namespace shardkeep
