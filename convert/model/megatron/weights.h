// What Megatron's modules do with each weight: where they register it, and how ranks share it.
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

// Of layers times experts. Far above real use, it bounds the lists that a file can make us build.
inline constexpr int64_t kMaxParameters = 1 << 18;

// Which of its own dimensions the tensor-parallel ranks divide.
enum class TpCut : uint8_t { kNone, kRows, kColumns, kUnknown };

// A key of torch_dist, taken apart.
struct WeightKey {
  std::string stack;             // "decoder" or "encoder" for a part of a layer, or else empty.
  std::optional<int64_t> layer;  // If the layers are not stacked.
  std::string path;              // Below the layer, if it is in one.

  explicit WeightKey(std::string_view key);

  bool is_stacked() const { return !stack.empty() && !layer; }
  bool is_expert() const { return !stack.empty() && path.starts_with(kExpertPrefix); }
  // The dimensions, for layers and experts, that stand before the weight's own.
  size_t leading_dims() const { return (is_stacked() ? 1 : 0) + (is_expert() ? 1 : 0); }
};

// The two choices that change the order in which a model registers its parameters.
struct ModuleStyle {
  bool fused_norms = false;      // Transformer Engine's, which lie inside the linear layers.
  bool grouped_experts = false;  // All experts' first layers, and then all second ones.
};

// Sorts as the parameters were registered. Empty for a tensor that is no known parameter.
std::optional<Dims> RegistrationRank(const WeightKey& key, int64_t layer, int64_t expert,
                                     ModuleStyle style);

TpCut TpCutOf(const WeightKey& key);

// For a part of an MLP's first layer, the key of the second layer's weight, which has half as many
// columns as the first has rows if the MLP is gated.
std::optional<std::string> SecondLayerKey(const std::string& key);
bool IsGatedIn(const Source& source, const std::string& key, const Dims& shape);

// The boxes of a tensor that make up what one rank holds of one layer and expert, which `leading`
// gives, in the order of the rank's rows. Empty if the shape does not divide.
std::vector<Box> RankBoxes(const Dims& shape, const Dims& leading, TpCut cut, bool is_gated,
                           int64_t tp, int64_t tp_rank);

// All positions in an array of this shape, in row-major order.
std::vector<Dims> Positions(const Dims& shape);

}  // namespace shardkeep::megatron
