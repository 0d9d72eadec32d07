// Describes a transformer as plain data. A model family is a function that fills this description
// in from a config.json.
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

// The longest sample of a model that has no table of positions, and so no limit.
inline constexpr int64_t kAnyLength = INT32_MAX;

// The names in the ModelSchema of a module's weight and bias. `bias` is empty if there is none.
struct Affine {
  std::string weight;
  std::string bias;
};

// The weights of one sublayer. It applies `norm`, then the `inputs` side by side, then attention or
// a nonlinearity, then `output`, and adds the residual connection.
struct SublayerSpec {
  Affine norm;
  // The query, key and value maps, or the gate and up maps. One entry may hold several, fused.
  std::vector<Affine> inputs;
  Affine output;
};

struct BlockSpec {
  SublayerSpec attention;
  // A decoder's attention to the output of the stack before it.
  std::optional<SublayerSpec> cross_attention;
  SublayerSpec feed_forward;
  float attention_scale = 1;
};

// An encoder or a decoder, which consists of an embedding, blocks and a final norm.
struct StackSpec {
  bool causal = true;
  std::string position_embedding;  // The name of the table of learned positions, or empty.
  // The name of the [buckets, heads] bias for all the stack's self-attention, or empty.
  std::string relative_table;
  std::vector<BlockSpec> blocks;
  Affine final_norm;
};

struct DropoutRates {
  float embedding = 0;
  float attention = 0;
  float residual = 0;
  float activation = 0;  // The rate inside the feed-forward network.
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
  // If true, the blocks' matrices are [inputs, outputs], and not the reverse.
  bool inputs_first = false;
  // The head_size / 2 rotary angles per position, or empty if positions are not rotary.
  std::vector<float> rotary_frequencies;
  std::optional<int64_t> padding_id;  // The token whose embedding gets no gradient from the lookup.
  int64_t relative_buckets = 0;
  int64_t relative_max_distance = 0;  // All distances from this one on share a bucket.
  // If true, masked residues are embedded as zeros, and the others are scaled to make up for them,
  // as in ESM.
  bool token_dropout = false;

  std::string token_embedding;
  // The model's one stack, or its encoder and its decoder. All use the same token embedding.
  std::vector<StackSpec> stacks;
  float output_scale = 1;  // The factor that is applied after the last stack's norm.
  // The weights of an optional layer before the head, which applies a linear map, the activation
  // and another norm.
  Affine transform;
  Affine transform_norm;
  Affine head;  // The output layer. Its weight is the token embedding if the two are tied.

  // The names of the weights whose gradients are kept in FP32, even in a BF16 model.
  std::set<std::string> fp32_grads;

  // These add the weights of `module` to `schema`, and return their names. `deviation` is the
  // standard deviation of a weight's fresh values.
  std::string AddTable(const std::string& module, int64_t rows, float deviation);
  Affine AddNorm(const std::string& module);
  Affine AddLinear(const std::string& module, int64_t inputs, int64_t outputs, bool bias,
                   float deviation);
  // Sets the weight of `head` to the token embedding if `tied` is set, and otherwise to a new
  // weight of `module`.
  void AddHead(const std::string& module, bool tied, float deviation);
};

// Reads a number of layers as ConfigReader::Size does. Throws Error for more than 10,000, since
// dropout's sites are numbered in 16 bits.
int64_t ReadLayerCount(ConfigReader& config, ConfigReader::Keys keys,
                       std::optional<int64_t> fallback = {});

// Returns the activation function that transformers calls `name`, or nothing if it is not
// supported.
std::optional<Nonlinearity> FindNonlinearity(const std::string& name);
Nonlinearity ReadNonlinearity(ConfigReader& config, std::string_view key,
                              std::string_view fallback);

// Each of these describes a model of one family from its `config`. `checkpoint` is the model's
// checkpoint or null, and may say more than the configuration does.
TransformerSpec DescribeGpt2(ConfigReader& config, const Source* checkpoint);
TransformerSpec DescribeLlama(ConfigReader& config,
                              const Source* checkpoint);  // Mistral and Qwen2 use this too.
TransformerSpec DescribeT5(ConfigReader& config, const Source* checkpoint);
TransformerSpec DescribeEsm(ConfigReader& config, const Source* checkpoint);

}  // namespace shardkeep::train
