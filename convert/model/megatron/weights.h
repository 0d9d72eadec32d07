// Describes what Megatron's modules do with each weight: in which order they register it, and how
// ranks divide it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/model/source.h"

namespace shardkeep::megatron {

inline constexpr std::string_view kWordEmbeddings = "embedding.word_embeddings.weight";
inline constexpr std::string_view kOutputWeight = "output_layer.weight";
inline constexpr std::string_view kExpertPrefix = "mlp.experts.experts.";
inline constexpr std::string_view kExtraState = "_extra_state";

// The most layers times experts that a tensor may stack. This is far above real use, and bounds the
// lists that a file can make us build.
inline constexpr int64_t kMaxParameters = 1 << 18;

// The dimension of a weight that the tensor-parallel ranks divide.
enum class TpCut : uint8_t { kNone, kRows, kColumns, kUnknown };

// The parts of a weight's name in Megatron's torch_dist format.
struct WeightKey {
  // "decoder" or "encoder" if the weight belongs to a layer, or else an empty string.
  std::string stack;
  std::optional<int64_t> layer;  // The layer's number, unless the tensor stacks all layers.
  // The name within the layer, or the whole name for a weight outside the layers.
  std::string path;

  explicit WeightKey(std::string_view key);

  bool is_stacked() const { return !stack.empty() && !layer; }
  bool is_expert() const { return !stack.empty() && path.starts_with(kExpertPrefix); }
  // Returns how many dimensions, for stacked layers and experts, precede the weight's own.
  size_t leading_dims() const { return (is_stacked() ? 1 : 0) + (is_expert() ? 1 : 0); }
};

// The two choices that change the order in which a model registers its parameters.
struct ModuleStyle {
  // If true, the norms lie inside the linear layers, as in Transformer Engine.
  bool fused_norms = false;
  // If true, the first linear layers of all experts come before all second ones.
  bool grouped_experts = false;
};

// Returns a key by which parameters sort in the order in which a model of this `style` registers
// them. Returns nothing if `key` is not a known parameter.
std::optional<Dims> RegistrationRank(const WeightKey& key, int64_t layer, int64_t expert,
                                     ModuleStyle style);

TpCut TpCutOf(const WeightKey& key);

// If `key` is the weight or the bias of an MLP's first linear layer, returns the name of the second
// layer's weight. In a gated MLP, that has half as many columns as the first layer has rows.
std::optional<std::string> SecondLayerKey(const std::string& key);

// Returns whether the tensor `key`, of this `shape`, belongs to the first linear layer of a gated
// MLP in `source`.
bool IsGatedIn(const Source& source, const std::string& key, const Dims& shape);

// Returns the boxes of a tensor of this `shape` that tensor-parallel rank `tp_rank` of `tp` holds,
// in the order of that rank's rows. `leading` selects one layer and expert. The result is empty if
// the shape does not divide evenly.
std::vector<Box> RankBoxes(const Dims& shape, const Dims& leading, TpCut cut, bool is_gated,
                           int64_t tp, int64_t tp_rank);

// Returns all positions in an array of this `shape`, in row-major order.
std::vector<Dims> Positions(const Dims& shape);

}  // namespace shardkeep::megatron
