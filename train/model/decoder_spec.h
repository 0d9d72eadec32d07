// A decoder-only transformer, as data. A model family is a function that fills this in from a
// config.json.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "train/device/ops.h"
#include "train/model/config_reader.h"
#include "train/strategy/model.h"

namespace shardkeep::train {

// Names in the inventory. `bias` is empty where there is none.
struct Affine {
  std::string weight;
  std::string bias;
};

// norm, `inputs` side by side, attention or a nonlinearity, `output`, and the residual connection.
struct SublayerSpec {
  Affine norm;
  std::vector<Affine> inputs;  // Query, key and value; or gate and up. One may hold several.
  Affine output;
};

struct BlockSpec {
  SublayerSpec attention;
  SublayerSpec feed_forward;
  float attention_scale = 1;
};

struct DropoutRates {
  float embedding = 0;
  float attention = 0;
  float residual = 0;
};

struct DecoderSpec {
  Inventory inventory;
  Architecture::Limits limits;

  int64_t hidden = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  NormKind norm = NormKind::kLayer;
  float norm_epsilon = 0;
  Activation activation;
  DropoutRates dropout;
  bool inputs_first = false;  // The blocks' matrices are [inputs, outputs], and not the reverse.
  std::vector<float> rotary_frequencies;  // Empty, or head_size / 2 angles per position.
  std::optional<int64_t> padding_id;      // Its embedding gets no gradient from the lookup.

  std::string token_embedding;
  std::string position_embedding;  // Or empty.
  std::vector<BlockSpec> blocks;
  Affine final_norm;
  std::string head;  // The token embedding's name, if the two are tied.

  std::set<std::string> fp32_grads;

  // These add to the inventory, and return what they have added.
  std::string AddTable(const std::string& module, int64_t rows, float deviation);
  Affine AddNorm(const std::string& module);
  Affine AddLinear(const std::string& module, int64_t inputs, int64_t outputs, bool bias,
                   float deviation);
  // Sets `head`, which transformers calls "lm_head".
  void AddHead(bool tied, float deviation);
};

// Within the limit that the numbering of dropout's sites sets.
int64_t ReadLayerCount(ConfigReader& config, ConfigReader::Keys keys,
                       std::optional<int64_t> fallback = {});

// By one of transformers' names for it.
Nonlinearity ReadNonlinearity(ConfigReader& config, std::string_view key,
                              std::string_view fallback);

DecoderSpec DescribeGpt2(ConfigReader& config);
// Also Mistral and Qwen2.
DecoderSpec DescribeLlama(ConfigReader& config);

}  // namespace shardkeep::train
