// Gathers an optimizer's state in one form, however the checkpoint names it. This is a part of
// ModelView.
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

// Each framework has its own keys for master weights and for their 16-bit remainders.
// OptimizerState always uses these two.
inline constexpr std::string_view kMasterStateKey = "master";
inline constexpr std::string_view kRemainderStateKey = "remainder";

struct OptimizerState {
  // The name of the tensor or object that holds each piece of state, by the weight's own name and
  // then by a key such as "exp_avg" or "step". A parameter that is none of the weights is listed
  // under the optimizer's name for it.
  std::map<std::string, std::map<std::string, std::string>> parameters;
  // The name of the entry that holds one step count for all parameters, if there is one.
  std::optional<std::string> step;
  // The parameter groups. Each is a dict of hyperparameters, whose "params" lists names that are
  // spelled as in `parameters`.
  Value::Items groups;
  // The names of the optimizer's other objects, such as its loss scaler, by their keys.
  std::map<std::string, std::string> settings;
  // The names of everything else that belongs to the optimizer, such as flat buckets.
  std::vector<std::string> unknown;
};

// Implements ModelView::Optimizer, which documents the arguments.
OptimizerState GatherOptimizerState(const Source& source, const StateEntries& entries,
                                    const ModelWeights& weights,
                                    const std::vector<size_t>& usual_order, const Context& context);

}  // namespace shardkeep
