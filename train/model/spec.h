// A transformer, as data. A model family is a function that fills this in from a
// config.json.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/model/source.h"
#include "train/device/ops.h"
#include "train/model/config_reader.h"
#include "train/strategy/model.h"

namespace shardkeep::train {

// The limit of a model that has no table of positions.
inline constexpr int64_t kAnyLength = INT32_MAX;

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
  std::optional<SublayerSpec> cross_attention;  // Keys and values come from the stack before.
  SublayerSpec feed_forward;
  float attention_scale = 1;
};

// An embedding, blocks and a norm.
struct StackSpec {
  bool causal = true;
  std::string position_embedding;  // Or empty.
  std::string relative_table;      // Or empty. [buckets, heads]: a bias for all its self-attention.
  std::vector<BlockSpec> blocks;
  Affine final_norm;
};

struct DropoutRates {
  float embedding = 0;
  float attention = 0;
  float residual = 0;
  float activation = 0;  // Inside the feed-forward network.
  float final_norm = 0;
};

struct TransformerSpec {
  ModelSchema schema;
  Architecture::Limits limits;
  Task task;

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
  int64_t relative_buckets = 0;
  int64_t relative_max_distance = 0;  // From which on all distances share a bucket.
  // ESM's: masked residues are embedded as zeros, and the others scaled to make up for them.
  bool token_dropout = false;

  std::string token_embedding;
  // One, or an encoder and a decoder. All have the same token embedding.
  std::vector<StackSpec> stacks;
  float output_scale = 1;  // After the last stack's norm.
  // Optional, before the head: a linear map, the activation and another norm.
  Affine transform;
  Affine transform_norm;
  Affine head;  // Its weight is the token embedding, if the two are tied.

  std::set<std::string> fp32_grads;

  // These add to the inventory, and return what they have added.
  std::string AddTable(const std::string& module, int64_t rows, float deviation);
  Affine AddNorm(const std::string& module);
  Affine AddLinear(const std::string& module, int64_t inputs, int64_t outputs, bool bias,
                   float deviation);
  // Sets the weight of `head`.
  void AddHead(const std::string& module, bool tied, float deviation);
};

// Within the limit that the numbering of dropout's sites sets.
int64_t ReadLayerCount(ConfigReader& config, ConfigReader::Keys keys,
                       std::optional<int64_t> fallback = {});

// By one of transformers' names for it.
std::optional<Nonlinearity> FindNonlinearity(const std::string& name);
Nonlinearity ReadNonlinearity(ConfigReader& config, std::string_view key,
                              std::string_view fallback);

// The model's checkpoint, if it has one, may say more than its configuration.
TransformerSpec DescribeGpt2(ConfigReader& config, const Source* checkpoint);
TransformerSpec DescribeLlama(ConfigReader& config,
                              const Source* checkpoint);  // Also Mistral and Qwen2.
TransformerSpec DescribeT5(ConfigReader& config, const Source* checkpoint);
TransformerSpec DescribeEsm(ConfigReader& config, const Source* checkpoint);

}  // namespace shardkeep::train
