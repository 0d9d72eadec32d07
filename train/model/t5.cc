#include <algorithm>
#include <array>
#include <cmath>

#include <fmt/core.h>

#include "train/model/spec.h"
#include "train/state/untrained_tensors.h"

namespace shardkeep::train {
namespace {

Activation ReadT5Activation(ConfigReader& config) {
  constexpr std::string_view kGated = "gated-";
  std::string name = config.Text("feed_forward_proj", "relu");
  const bool gated = name.starts_with(kGated);
  if (gated) name = name == "gated-gelu" ? "gelu_new" : name.substr(kGated.size());
  if (!FindNonlinearity(name))
    config.Refuse("feed_forward_proj", "relu, gelu and silu, gated or not");
  // transformers derives these two keys from "feed_forward_proj", and then lets stored values
  // overrule that.
  return {ReadNonlinearity(config, "dense_act_fn", name), config.Flag("is_gated_act", gated)};
}

int32_t ReadTokenId(ConfigReader& config, std::string_view key, int64_t fallback,
                    int64_t vocab_size) {
  const int64_t id = config.Integer(key).value_or(fallback);
  if (id < 0 || id >= vocab_size) config.Refuse(key, "ids within the vocabulary");
  return static_cast<int32_t>(id);
}

// Adds an encoder or a decoder to `spec`. Its weights are initialized as in Mesh TensorFlow, which
// makes up for the unscaled attention scores.
void AddT5Stack(TransformerSpec& spec, bool is_decoder, int64_t layers, int64_t inner,
                float factor) {
  const int64_t hidden = spec.hidden;
  const int64_t width = spec.heads * spec.head_size;
  const auto over_root_of = [&](int64_t size) {
    return factor / std::sqrt(static_cast<float>(size));
  };
  const auto linear = [&](const std::string& module, int64_t inputs, int64_t outputs) {
    return spec.AddLinear(module, inputs, outputs, false, over_root_of(inputs));
  };
  const auto attention = [&](const std::string& module) -> SublayerSpec {
    return {.inputs = {spec.AddLinear(module + "q", hidden, width, false,
                                      over_root_of(hidden * spec.head_size)),
                       linear(module + "k", hidden, width), linear(module + "v", hidden, width)},
            .output = linear(module + "o", width, hidden)};
  };

  const std::string name = is_decoder ? "decoder" : "encoder";
  StackSpec stack{.causal = is_decoder};
  for (int64_t i = 0; i < layers; ++i) {
    const auto part = [&](int number) {
      return fmt::format("{}.block.{}.layer.{}.", name, i, number);
    };
    BlockSpec& block = stack.blocks.emplace_back();
    block.attention = attention(part(0) + "SelfAttention.");
    if (i == 0) {
      stack.relative_table = part(0) + "SelfAttention.relative_attention_bias.weight";
      spec.schema.weights.push_back(
          {stack.relative_table, {spec.relative_buckets, spec.heads}, 0, over_root_of(hidden)});
    }
    block.attention.norm = spec.AddNorm(part(0) + "layer_norm");
    if (is_decoder) {
      block.cross_attention.emplace(attention(part(1) + "EncDecAttention.")).norm =
          spec.AddNorm(part(1) + "layer_norm");
    }
    const std::string last = part(is_decoder ? 2 : 1);
    const std::string dense = last + "DenseReluDense.";
    block.feed_forward.inputs = {
        linear(dense + (spec.activation.gated ? "wi_0" : "wi"), hidden, inner)};
    if (spec.activation.gated)
      block.feed_forward.inputs.push_back(linear(dense + "wi_1", hidden, inner));
    block.feed_forward.output = linear(dense + "wo", inner, hidden);
    block.feed_forward.norm = spec.AddNorm(last + "layer_norm");
  }
  stack.final_norm = spec.AddNorm(name + ".final_layer_norm");
  spec.schema.tied[name + ".embed_tokens.weight"] = spec.token_embedding;
  // The table keeps an FP32 gradient, since each of its elements sums the terms of very many
  // scores.
  spec.fp32_grads.insert(stack.relative_table);
  spec.stacks.push_back(std::move(stack));
}

}  // namespace

// Keys that are absent get the defaults of transformers' T5Config.
TransformerSpec DescribeT5(ConfigReader& config, const Source* checkpoint) {
  TransformerSpec spec;
  const int64_t vocab_size = config.Size({"vocab_size"}, 32128);
  spec.limits = {vocab_size, config.Size({"n_positions"}, 512), kAnyLength};
  spec.task = {.kind = Task::Kind::kSourceToTarget,
               .pad_id = ReadTokenId(config, "pad_token_id", 0, vocab_size),
               .end_id = ReadTokenId(config, "eos_token_id", 1, vocab_size)};
  spec.task.start_id = ReadTokenId(config, "decoder_start_token_id", spec.task.pad_id, vocab_size);
  spec.hidden = config.Size({"hidden_size", "d_model"}, 512);
  spec.heads = spec.kv_heads = config.Size({"num_attention_heads", "num_heads"}, 8);
  spec.head_size = config.Size({"head_dim", "d_kv"}, 64);
  spec.norm = NormKind::kRms;
  spec.norm_epsilon = static_cast<float>(config.Number("layer_norm_epsilon", 1e-6));
  spec.activation = ReadT5Activation(config);
  const float rate = config.Rate("dropout_rate", 0.1F);
  spec.dropout = {rate, rate, rate, rate, rate};
  spec.relative_buckets = config.Size({"relative_attention_num_buckets"}, 32);
  spec.relative_max_distance = config.Size({"relative_attention_max_distance"}, 128);
  if (spec.relative_buckets < 4) config.Refuse("relative_attention_num_buckets", "4 or more");
  if (spec.relative_max_distance <= spec.relative_buckets / 2) {
    config.Refuse("relative_attention_max_distance", "more than half the number of buckets");
  }
  config.RequireOff({"is_decoder"});
  config.Ignore({"classifier_dropout"});

  // transformers 4 scales the decoder's output exactly if the head is tied. Version 5 has a key for
  // the scaling, calls every head tied, and keeps the head separate if the checkpoint stores it so.
  const bool says_tied = config.Flag("tie_word_embeddings", true);
  if (config.Flag("scale_decoder_outputs", says_tied)) {
    spec.output_scale = 1 / std::sqrt(static_cast<float>(spec.hidden));
  }
  const auto factor = static_cast<float>(config.Number("initializer_factor", 1));
  const int64_t layers = ReadLayerCount(config, {"num_hidden_layers", "num_layers"}, 6);
  const int64_t inner = config.Size({"d_ff"}, 2048);
  spec.token_embedding = spec.AddTable("shared", vocab_size, factor);
  spec.fp32_grads = {spec.token_embedding};
  AddT5Stack(spec, false, layers, inner, factor);
  AddT5Stack(spec, true, ReadLayerCount(config, {"num_decoder_layers"}, layers), inner, factor);
  // A file may keep the embedding under any one of its names.
  const auto is_apart = [&](const char* embedding) {
    return checkpoint != nullptr && StoresApart(*checkpoint, "lm_head.weight", embedding);
  };
  const std::array names = {"shared.weight", "encoder.embed_tokens.weight",
                            "decoder.embed_tokens.weight"};
  spec.AddHead("lm_head", says_tied && std::ranges::none_of(names, is_apart), factor);
  // The first T5 checkpoints have this tensor, and no model has ever used it.
  spec.schema.buffers = {"*EncDecAttention.relative_attention_bias.weight"};
  return spec;
}

}  // namespace shardkeep::train
