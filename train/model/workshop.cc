#include "train/model/workshop.h"

#include <cmath>

namespace shardkeep::train {
namespace {

Collectives* ConnectTiedStages(const DecoderSpec& spec, Topology& topology) {
  const int stages = topology.sizes().pp;
  if (stages == 1 || spec.head != spec.token_embedding) return nullptr;
  const int stage = topology.rank(Axis::kPp);
  return &topology.Subgroup(Axis::kPp, stage + 1 == stages ? 0 : stage);
}

Collectives* ConnectKvSharers(const DecoderSpec& spec, Topology& topology) {
  const int sharers = static_cast<int>(topology.sizes().tp / spec.kv_heads);
  return sharers > 1 ? &topology.Subgroup(Axis::kTp, topology.rank(Axis::kTp) / sharers) : nullptr;
}

Buffer RotaryTable(const std::vector<float>& frequencies, int64_t length, Memory& memory) {
  if (frequencies.empty()) return {};
  std::vector<float> table;
  for (int64_t position = 0; position < length; ++position) {
    for (const bool is_sine : {false, true}) {
      for (const float frequency : frequencies) {
        // Rounded to FP32 first, as it was when the weights were trained.
        const float angle = static_cast<float>(position) * frequency;
        table.push_back(is_sine ? std::sin(angle) : std::cos(angle));
      }
    }
  }
  return memory.Upload(DType::kF32, table, 2 * std::ssize(frequencies));
}

}  // namespace

Workshop::Workshop(const DecoderSpec& its_spec, const ModelOptions& its_options, Topology& topology,
                   Device& device, Memory& its_memory)
    : spec(its_spec),
      options(its_options),
      ops(device.ops()),
      memory(its_memory),
      tensor(topology.tensor(), topology.sizes().sequence_parallel, memory),
      split(spec, topology.sizes().tp),
      rotary_table(RotaryTable(spec.rotary_frequencies, options.max_length, memory)),
      tied_stages_(ConnectTiedStages(spec, topology)),
      kv_sharers_(ConnectKvSharers(spec, topology)) {}

Parameter* Workshop::Declare(const std::vector<std::string>& names) {
  const std::string& first = names.front();
  if (first.empty()) return nullptr;
  const int rank = tensor.ranks().rank();
  Parameter& parameter = parameters_.emplace_back();
  declared_.push_back(&parameter);
  std::vector<Sharding> parts;
  for (const std::string& name : names) {
    parts.push_back(split.PartOf(name, rank));
    parameter.fp32_grad |= spec.fp32_grads.contains(name);
  }
  parameter.sharding = Fused(0, parts);
  parameter.is_copy = rank % split.SharersOf(first) != 0;

  if (first == spec.token_embedding) {
    parameter.partial_over = tied_stages_;
    parameter.is_copy = tied_stages_ != nullptr && tied_stages_->rank() != 0;
  } else if (!split.IsInside(first)) {
    // With all tokens, each rank computes the whole gradient for itself.
    parameter.partial_over = tensor.splits_tokens() ? &tensor.ranks() : nullptr;
  } else if (split.SharersOf(first) > 1) {
    parameter.partial_over = kv_sharers_;
  }
  return &parameter;
}

Dropout Workshop::DropoutOutside(float rate, uint16_t site, const Batch& batch,
                                 const Pass& pass) const {
  return {pass.with_dropout ? rate : 0, pass.dropout_key, site, tensor.Outside(batch.samples),
          tensor.Outside(batch.positions)};
}

}  // namespace shardkeep::train
