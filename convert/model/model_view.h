// A Source knows names and bytes. A ModelView over it knows what they are: which tensors are the
// model's weights and under which wrapper, and which are optimizer state and of which weight. No
// other code decides that.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "convert/model/config.h"
#include "convert/model/model_weights.h"
#include "convert/model/optimizer_state.h"
#include "convert/model/slots.h"
#include "convert/model/state_entries.h"

namespace shardkeep {

// Sorts the names of one Source into weights, optimizer state and the rest. The view borrows its
// source. Making one reads no tensor, and takes time in proportion to the number of names, so keep
// it for as long as the source stays the same.
class ModelView {
 public:
  explicit ModelView(const Source& source);

  const Source& source() const { return source_; }

  // Returns the source's config.json, if it has one. Throws Error (kCorrupt) if that is no JSON.
  std::optional<ModelConfig> Config() const { return ReadModelConfig(source_); }

  // Returns whether the tensor, object or unreadable entry `name` belongs to an optimizer. That
  // follows from recorded structure or from its pairing with a weight, never from spelling alone.
  bool IsOptimizerState(std::string_view name) const { return state_.contains(name); }

  // Returns whether `name` is spelled like an optimizer's moment although it pairs with no weight.
  // It counts as a weight, but a caller that would resume training has reason to refuse it.
  bool MayBeUnpairedMoment(std::string_view name) const {
    return !IsOptimizerState(name) && HasMomentKey(name);
  }

  // Returns whether the source holds more than a model: optimizer state, or values such as a step.
  bool IsTrainingState() const;

  // Returns whether the weights have Megatron's names, in whatever format they are now.
  bool HasMegatronNames() const { return megatron_wrapper_.has_value(); }

  // Returns the model's weights under its own names. Without evidence, the model is the module that
  // was trained, whose names are those of its named_parameters(). Throws Error (kInvalidArgument),
  // listing the candidates, where the evidence leaves more than one answer.
  ModelWeights Weights(const NameEvidence& evidence = {}) const;

  // Returns the optimizer's state under the names of `weights`. Parameters that the optimizer only
  // numbers get their names from its groups, or else from the model's order. If the source records
  // no order, `usual_order` is used. Throws Error (kInvalidArgument) if that leaves a doubt, or if
  // there are several optimizers other than those of one Megatron chain.
  OptimizerState Optimizer(const ModelWeights& weights, const Context& context,
                           const std::vector<size_t>& usual_order = {}) const;

  // Returns the indices of the weights, their master weights and Adam's moments, each by the
  // weight's name. All other tensors are in `SlotTable::others`. Pass an empty `optimizer` to have
  // the weights alone.
  SlotTable Slots(const ModelWeights& weights, const OptimizerState& optimizer) const;

 private:
  const Source& source_;
  StateEntries state_;
  std::optional<std::string> megatron_wrapper_;
};

}  // namespace shardkeep
