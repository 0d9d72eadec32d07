#include "convert/model/megatron/weights.h"

#include <algorithm>
#include <array>
#include <span>

#include "convert/model/megatron/arguments.h"

namespace shardkeep::megatron {
namespace {

struct Module {
  std::string_view path;
  TpCut cut = TpCut::kNone;
};

// This list and the next two are in the order in which Megatron registers parameters.
constexpr auto kModelModules = std::to_array<Module>({
    {"embedding.word_embeddings", TpCut::kRows},
    {"embedding.position_embeddings"},
    {"embedding.tokentype_embeddings"},
    {"encoder_relative_pos_emb.relative_attention_bias"},
    {"decoder_relative_pos_emb.relative_attention_bias"},
    {"encoder"},
    {"encoder.final_layernorm"},
    {"decoder"},
    {"decoder.final_layernorm"},
    {"lm_head.dense"},
    {"lm_head.layer_norm"},
    {"lm_head.output_layer", TpCut::kRows},
    {"output_layer", TpCut::kRows},
    {"binary_head"},
    {"pooler.dense"},
});

constexpr auto kLayerModules = std::to_array<Module>({
    {"input_layernorm"},
    {"self_attention.linear_proj", TpCut::kColumns},
    {"self_attention.linear_qkv", TpCut::kRows},
    {"self_attention.linear_q_proj", TpCut::kRows},
    // Whether the down projections are cut depends on the layer spec.
    {"self_attention.linear_q_down_proj", TpCut::kUnknown},
    {"self_attention.linear_q_up_proj", TpCut::kRows},
    {"self_attention.linear_kv_down_proj", TpCut::kUnknown},
    {"self_attention.linear_kv_up_proj", TpCut::kRows},
    {"self_attention.q_layernorm"},
    {"self_attention.k_layernorm"},
    {"self_attention.kv_layernorm"},
    {"pre_cross_attn_layernorm"},
    {"cross_attention.linear_proj", TpCut::kColumns},
    {"cross_attention.linear_q", TpCut::kRows},
    {"cross_attention.linear_kv", TpCut::kRows},
    {"pre_mlp_layernorm"},
    {"mlp.linear_fc1", TpCut::kRows},
    {"mlp.linear_fc2", TpCut::kColumns},
    {"mlp.router"},
    {"mlp.experts.experts.linear_fc1", TpCut::kRows},
    {"mlp.experts.experts.linear_fc2", TpCut::kColumns},
    {"mlp.shared_experts"},
    {"mlp.shared_experts.linear_fc1", TpCut::kRows},
    {"mlp.shared_experts.linear_fc2", TpCut::kColumns},
});

constexpr auto kLeaves = std::to_array<std::string_view>(
    {"layer_norm_weight", "layer_norm_bias", "weight", "bias", "gate_weight"});

int64_t IndexOf(std::span<const Module> modules, std::string_view path) {
  return std::ranges::find(modules, path, &Module::path) - modules.begin();
}

struct Parameter {
  Module module;
  int64_t module_index = 0;
  std::string_view leaf;
  int64_t leaf_index = 0;

  bool is_fused_norm() const { return leaf.starts_with("layer_norm_"); }
};

std::optional<Parameter> FindParameter(const WeightKey& key) {
  const std::span<const Module> modules =
      key.stack.empty() ? std::span<const Module>(kModelModules) : kLayerModules;
  const std::string_view path = key.path;
  const size_t dot = path.rfind('.');
  if (dot == std::string_view::npos) return std::nullopt;
  const int64_t module = IndexOf(modules, path.substr(0, dot));
  const auto* leaf = std::ranges::find(kLeaves, path.substr(dot + 1));
  if (module == std::ssize(modules) || leaf == kLeaves.end()) return std::nullopt;
  return Parameter{modules[module], module, *leaf, leaf - kLeaves.begin()};
}

}  // namespace

WeightKey::WeightKey(std::string_view key) : path(key) {
  for (const std::string name : {"decoder", "encoder"}) {
    std::optional<std::string_view> rest = After(key, name + ".layers.");
    if (!rest) continue;
    stack = name;
    layer = TakeNumber(*rest, "");
    path = layer ? After(*rest, ".").value_or(*rest) : *rest;
  }
}

std::optional<Dims> RegistrationRank(const WeightKey& key, int64_t layer, int64_t expert,
                                     ModuleStyle style) {
  const std::optional<Parameter> parameter = FindParameter(key);
  if (!parameter) return std::nullopt;
  if (key.stack.empty()) return Dims{parameter->module_index, parameter->leaf_index};
  const int64_t stack = IndexOf(kModelModules, key.stack);
  int64_t module = parameter->module_index;
  if (key.is_expert()) {
    const int64_t experts = IndexOf(kLayerModules, "mlp.experts.experts.linear_fc1");
    return style.grouped_experts
               ? Dims{stack, layer, module, expert, parameter->leaf_index}
               : Dims{stack, layer, experts, expert, module, parameter->leaf_index};
  }
  if (!style.fused_norms && key.path.starts_with("self_attention.linear_qkv.layer_norm_"))
    module = IndexOf(kLayerModules, "input_layernorm");
  return Dims{stack, layer, module, parameter->leaf_index};
}

TpCut TpCutOf(const WeightKey& key) {
  // This is a buffer, so the lists of parameters lack it.
  if (key.path == "mlp.router.expert_bias") return TpCut::kNone;
  const std::optional<Parameter> parameter = FindParameter(key);
  if (!parameter) return TpCut::kUnknown;
  const TpCut cut = parameter->module.cut;
  const bool is_whole =
      parameter->is_fused_norm() || (cut == TpCut::kColumns && parameter->leaf == "bias");
  return is_whole ? TpCut::kNone : cut;
}

std::optional<std::string> SecondLayerKey(const std::string& key) {
  if (!key.ends_with(".linear_fc1.weight") && !key.ends_with(".linear_fc1.bias"))
    return std::nullopt;
  return key.substr(0, key.rfind("linear_fc1")) + "linear_fc2.weight";
}

bool IsGatedIn(const Source& source, const std::string& key, const Dims& shape) {
  const std::optional<size_t> second = source.FindTensor(SecondLayerKey(key).value_or(key));
  if (!second || !SecondLayerKey(key)) return false;
  const Dims& second_shape = source.tensors()[*second].shape;
  const size_t rows = WeightKey(key).leading_dims();
  return rows < shape.size() && !second_shape.empty() && shape[rows] == 2 * second_shape.back();
}

std::vector<Box> RankBoxes(const Dims& shape, const Dims& leading, TpCut cut, bool is_gated,
                           int64_t tp, int64_t tp_rank) {
  if (leading.size() > shape.size()) return {};
  Box box = WholeBox(shape);
  std::ranges::copy(leading, box.offset.begin());
  std::fill_n(box.shape.begin(), leading.size(), 1);
  if (tp == 1 || cut == TpCut::kNone || cut == TpCut::kUnknown) return {box};
  const size_t dim = leading.size() + (cut == TpCut::kColumns ? 1 : 0);
  const int64_t halves = is_gated ? 2 : 1;
  if (dim >= shape.size() || shape[dim] % (halves * tp) != 0) return {};
  box.shape[dim] /= halves * tp;
  std::vector<Box> boxes;
  for (int64_t half = 0; half < halves; ++half) {
    box.offset[dim] = (half * tp + tp_rank) * box.shape[dim];
    boxes.push_back(box);
  }
  return boxes;
}

std::vector<Dims> Positions(const Dims& shape) {
  const Box whole = WholeBox(shape);
  std::vector<Dims> positions(ElementCount(shape));
  for (int64_t i = 0; i < std::ssize(positions); ++i) positions[i] = PositionAt(whole, i);
  return positions;
}

}  // namespace shardkeep::megatron
