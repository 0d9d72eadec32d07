#include <algorithm>
#include <cmath>
#include <numbers>

#include <fmt/core.h>

#include "train/model/spec.h"

namespace shardkeep::train {
namespace {

// Returns a rotary `frequency` after Llama 3's scaling. Long waves are stretched by the factor,
// short ones stay, and those between are blended.
double Llama3Frequency(double frequency, ConfigReader& rope, int64_t context) {
  const double low = rope.Number("low_freq_factor");
  const double high = rope.Number("high_freq_factor");
  const auto trained =
      static_cast<double>(rope.Size({"original_max_position_embeddings"}, context));
  const double turns = trained * frequency / (2 * std::numbers::pi);
  const double kept = turns >= high ? 1 : turns <= low ? 0 : (turns - low) / (high - low);
  return frequency * (kept + (1 - kept) / rope.Number("factor"));
}

std::vector<float> RotaryFrequencies(ConfigReader& config, int64_t head_size, int64_t context) {
  // transformers 4 has "rope_scaling" beside "rope_theta", and version 5 has both in
  // "rope_parameters".
  config.Ignore({"rope_parameters"});
  ConfigReader rope =
      config.Section(config.Has("rope_scaling") ? "rope_scaling" : "rope_parameters");
  for (ConfigReader* reader : {&config, &rope}) {
    if (reader->Number("partial_rotary_factor", 1) != 1) {
      reader->Refuse("partial_rotary_factor", "only 1");
    }
  }
  const double theta = rope.Number("rope_theta", config.Number("rope_theta", 10000));
  if (theta == 0) (rope.Has("rope_theta") ? rope : config).Refuse("rope_theta", "positive numbers");
  const std::string_view key = rope.Has("rope_type") ? "rope_type" : "type";
  const std::string kind = rope.Text(key, "default");
  if (kind != "default" && kind != "linear" && kind != "llama3") {
    rope.Refuse(key, "default, linear and llama3");
  }
  if (kind != "default" && rope.Number("factor") == 0) rope.Refuse("factor", "positive numbers");

  std::vector<float> frequencies;
  for (int64_t i = 0; i < head_size; i += 2) {
    double frequency = std::pow(theta, -static_cast<double>(i) / static_cast<double>(head_size));
    if (kind == "linear") frequency /= rope.Number("factor");
    if (kind == "llama3") frequency = Llama3Frequency(frequency, rope, context);
    frequencies.push_back(static_cast<float>(frequency));
  }
  return frequencies;
}

// Returns the longest sample that the model can take. The trainer does not implement sliding-window
// attention, so samples must fit in the window, where it equals full attention.
int64_t LongestSample(ConfigReader& config, const std::string& family) {
  config.Ignore({"sliding_window", "max_window_layers"});
  const std::vector<std::string> layers = config.Texts("layer_types");
  const auto has_layers = [&](const char* type) { return std::ranges::count(layers, type); };
  if (has_layers("full_attention") + has_layers("sliding_attention") != std::ssize(layers)) {
    config.Refuse("layer_types", "full_attention and sliding_attention");
  }
  if (family == "mistral")
    return config.IsNull("sliding_window") ? kAnyLength : config.Size({"sliding_window"}, 4096);
  const bool slides = family == "qwen2" && config.Flag("use_sliding_window", false);
  return slides ? config.Size({"sliding_window"}, 4096) : kAnyLength;
}

}  // namespace

// Most sizes have no default here, since the defaults of Llama, Mistral and Qwen2 differ.
TransformerSpec DescribeLlama(ConfigReader& config, const Source*) {
  const std::string family = config.Text("model_type", "");
  const bool is_llama = family == "llama";
  TransformerSpec spec;
  spec.limits = {config.Size({"vocab_size"}), config.Size({"max_position_embeddings"}, 2048),
                 LongestSample(config, family)};
  spec.hidden = config.Size({"hidden_size"});
  spec.heads = config.Size({"num_attention_heads"});
  spec.kv_heads =
      config.Size({"num_key_value_heads"}, is_llama ? std::optional(spec.heads) : std::nullopt);
  if (spec.heads % spec.kv_heads != 0) {
    config.Refuse("num_key_value_heads", fmt::format("divisors of the {} heads", spec.heads));
  }
  spec.head_size = config.Size({"head_dim"}, spec.hidden / spec.heads);
  if (spec.head_size % 2 != 0 || spec.head_size == 0) {
    config.Refuse(config.Has("head_dim") ? "head_dim" : "hidden_size", "heads of an even size");
  }
  spec.norm = NormKind::kRms;
  spec.norm_epsilon = static_cast<float>(config.Number("rms_norm_eps", 1e-6));
  spec.activation = {ReadNonlinearity(config, "hidden_act", "silu"), true};
  spec.dropout.attention = config.Rate("attention_dropout", 0);
  spec.rotary_frequencies = RotaryFrequencies(config, spec.head_size, spec.limits.context);
  spec.padding_id = config.Integer("pad_token_id");
  if (spec.padding_id && *spec.padding_id < 0) *spec.padding_id += spec.limits.vocab_size;
  config.RequireOff({"rope_interleaved", "use_mrope"});
  config.Ignore({"pretraining_tp", "is_llama_config"});

  const int64_t hidden = spec.hidden;
  const int64_t inner = config.Size({"intermediate_size"});
  const int64_t queries = spec.heads * spec.head_size;
  const int64_t keys = spec.kv_heads * spec.head_size;
  const bool attention_bias = is_llama && config.Flag("attention_bias", false);
  const bool qkv_bias = attention_bias || family == "qwen2";
  const bool mlp_bias = is_llama && config.Flag("mlp_bias", false);
  const auto deviation = static_cast<float>(config.Number("initializer_range", 0.02));

  spec.token_embedding = spec.AddTable("model.embed_tokens", spec.limits.vocab_size, deviation);
  StackSpec& stack = spec.stacks.emplace_back();
  for (int64_t i = 0, layers = ReadLayerCount(config, {"num_hidden_layers"}); i < layers; ++i) {
    const std::string layer = fmt::format("model.layers.{}.", i);
    const auto linear = [&](const char* name, int64_t inputs, int64_t outputs, bool bias) {
      return spec.AddLinear(layer + name, inputs, outputs, bias, deviation);
    };
    BlockSpec& block = stack.blocks.emplace_back();
    block.attention.inputs = {linear("self_attn.q_proj", hidden, queries, qkv_bias),
                              linear("self_attn.k_proj", hidden, keys, qkv_bias),
                              linear("self_attn.v_proj", hidden, keys, qkv_bias)};
    block.attention.output = linear("self_attn.o_proj", queries, hidden, attention_bias);
    block.feed_forward.inputs = {linear("mlp.gate_proj", hidden, inner, mlp_bias),
                                 linear("mlp.up_proj", hidden, inner, mlp_bias)};
    block.feed_forward.output = linear("mlp.down_proj", inner, hidden, mlp_bias);
    block.attention.norm = spec.AddNorm(layer + "input_layernorm");
    block.feed_forward.norm = spec.AddNorm(layer + "post_attention_layernorm");
    block.attention_scale = 1 / std::sqrt(static_cast<float>(spec.head_size));
  }
  stack.final_norm = spec.AddNorm("model.norm");
  spec.AddHead("lm_head", config.Flag("tie_word_embeddings", false), deviation);
  spec.schema.buffers = {"*rotary_emb.inv_freq"};
  spec.fp32_grads = {spec.token_embedding};
  return spec;
}

}  // namespace shardkeep::train
