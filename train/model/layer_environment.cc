#include "train/model/layer_environment.h"

#include <cmath>

#include "train/data/zig_zag.h"
#include "train/model/parts.h"

namespace shardkeep::train {
namespace {

std::map<std::string, Collectives*> ConnectTiedStages(const TransformerSpec& spec,
                                                      Topology& topology) {
  const int stage = topology.rank(Axis::kPp);
  std::map<std::string, Collectives*> groups;
  for (const auto& [name, stages] : WeightsTiedAcrossStages(spec, topology.sizes())) {
    groups[name] = &topology.Subgroup(Axis::kPp, stages.contains(stage) ? *stages.begin() : stage);
  }
  return groups;
}

Collectives* ConnectKvSharers(const TransformerSpec& spec, Topology& topology) {
  const int sharers = static_cast<int>(topology.sizes().tp / spec.kv_heads);
  return sharers > 1 ? &topology.Subgroup(Axis::kTp, topology.rank(Axis::kTp) / sharers) : nullptr;
}

Buffer RotaryTable(const std::vector<float>& frequencies, int64_t length, Memory& memory) {
  if (frequencies.empty()) return {};
  std::vector<float> table;
  for (int64_t position = 0; position < length; ++position) {
    for (const bool is_sine : {false, true}) {
      for (const float frequency : frequencies) {
        // The angle is rounded to FP32 first, as it was when published weights were trained.
        const float angle = static_cast<float>(position) * frequency;
        table.push_back(is_sine ? std::sin(angle) : std::cos(angle));
      }
    }
  }
  return memory.Upload(DType::kF32, table, 2 * std::ssize(frequencies));
}

}  // namespace

LayerEnvironment::LayerEnvironment(const TransformerSpec& its_spec, const ModelOptions& its_options,
                                   Topology& topology, Device& device, Memory& its_memory)
    : spec(its_spec),
      options(its_options),
      ops(device.ops()),
      memory(its_memory),
      tensor(topology.tensor(), topology.sizes().sequence_parallel, memory),
      context(topology.context(), ops, memory),
      split(spec, topology.sizes().tp),
      rotary_table(RotaryTable(spec.rotary_frequencies,
                               ZigZag(topology.sizes().cp).Padded(options.max_length), memory)),
      tied_stages_(ConnectTiedStages(spec, topology)),
      kv_sharers_(ConnectKvSharers(spec, topology)) {}

Parameter* LayerEnvironment::Declare(const std::vector<std::string>& names) {
  const std::string& first = names.front();
  if (first.empty()) return nullptr;
  const int rank = tensor.ranks().rank();
  const auto [place, is_new] = parameters_.try_emplace(first);
  Parameter& parameter = place->second;
  if (!is_new) return &parameter;
  declared_.push_back(&parameter);
  std::vector<Sharding> parts;
  for (const std::string& name : names) {
    parts.push_back(split.PartOf(name, rank));
    parameter.fp32_grad |= spec.fp32_grads.contains(name);
  }
  parameter.sharding = Fused(0, parts);
  parameter.is_copy = rank % split.SharersOf(first) != 0;

  if (const auto tied = tied_stages_.find(first); tied != tied_stages_.end()) {
    parameter.partial_over = tied->second;
    parameter.is_copy = tied->second->rank() != 0;
  } else if (!split.IsInside(first)) {
    // Without sequence parallelism, each rank has all tokens, and computes the whole gradient
    // itself.
    parameter.partial_over = tensor.splits_tokens() ? &tensor.ranks() : nullptr;
  } else if (split.SharersOf(first) > 1) {
    parameter.partial_over = kv_sharers_;
  }
  return &parameter;
}

Dropout LayerEnvironment::DropoutOutside(float rate, uint16_t site, const Tokens& tokens,
                                         const Pass& pass) const {
  return {pass.with_dropout ? rate : 0, pass.dropout_key, site, tensor.Outside(tokens.samples),
          tensor.Outside(tokens.positions)};
}

}  // namespace shardkeep::train
