#include <cmath>

#include <fmt/core.h>

#include "train/model/spec.h"

namespace shardkeep::train {

// Keys that are absent get the defaults of transformers' GPT2Config.
TransformerSpec DescribeGpt2(ConfigReader& config, const Source*) {
  TransformerSpec spec;
  const int64_t positions = config.Size({"max_position_embeddings", "n_positions"}, 1024);
  spec.limits = {config.Size({"vocab_size"}, 50257), positions, positions};
  spec.hidden = config.Size({"hidden_size", "n_embd"}, 768);
  spec.heads = spec.kv_heads = config.Size({"num_attention_heads", "n_head"}, 12);
  if (spec.hidden % spec.heads != 0) {
    config.Refuse("n_head", fmt::format("numbers that divide n_embd, {}", spec.hidden));
  }
  spec.head_size = spec.hidden / spec.heads;
  spec.norm = NormKind::kLayer;
  spec.norm_epsilon = static_cast<float>(config.Number("layer_norm_epsilon", 1e-5));
  spec.activation.function = ReadNonlinearity(config, "activation_function", "gelu_new");
  spec.dropout = {config.Rate("embd_pdrop", 0.1F), config.Rate("attn_pdrop", 0.1F),
                  config.Rate("resid_pdrop", 0.1F)};
  spec.inputs_first = true;
  // Attention is always computed in FP32, which is what "reorder_and_upcast_attn" asks for.
  config.Ignore({"reorder_and_upcast_attn", "n_ctx", "n_special", "predict_special_tokens",
                 "summary_activation", "summary_first_dropout", "summary_proj_to_labels",
                 "summary_type", "summary_use_proj"});

  const int64_t hidden = spec.hidden;
  const int64_t layers = ReadLayerCount(config, {"num_hidden_layers", "n_layer"}, 12);
  const int64_t inner = config.Size({"n_inner"}, 4 * hidden);
  const auto deviation = static_cast<float>(config.Number("initializer_range", 0.02));
  const float residual_deviation = deviation / std::sqrt(static_cast<float>(2 * layers));
  const float scale = config.Flag("scale_attn_weights", true)
                          ? 1 / std::sqrt(static_cast<float>(spec.head_size))
                          : 1;
  const bool scale_by_layer = config.Flag("scale_attn_by_inverse_layer_idx", false);

  spec.token_embedding = spec.AddTable("transformer.wte", spec.limits.vocab_size, deviation);
  StackSpec& stack = spec.stacks.emplace_back();
  stack.position_embedding = spec.AddTable("transformer.wpe", positions, deviation);
  for (int64_t i = 0; i < layers; ++i) {
    const std::string layer = fmt::format("transformer.h.{}.", i);
    stack.blocks.push_back(
        {{spec.AddNorm(layer + "ln_1"),
          {spec.AddLinear(layer + "attn.c_attn", hidden, 3 * hidden, true, deviation)},
          spec.AddLinear(layer + "attn.c_proj", hidden, hidden, true, residual_deviation)},
         std::nullopt,
         {spec.AddNorm(layer + "ln_2"),
          {spec.AddLinear(layer + "mlp.c_fc", hidden, inner, true, deviation)},
          spec.AddLinear(layer + "mlp.c_proj", inner, hidden, true, residual_deviation)},
         scale_by_layer ? scale / static_cast<float>(i + 1) : scale});
  }
  stack.final_norm = spec.AddNorm("transformer.ln_f");
  spec.AddHead("lm_head", config.Flag("tie_word_embeddings", true), deviation);
  spec.schema.buffers = {"*.attn.bias", "*.attn.masked_bias"};

  // The embeddings keep FP32 gradients. A frequent token or position sums many small terms into one
  // row, and BF16 would lose them.
  spec.fp32_grads = {spec.token_embedding, stack.position_embedding};
  return spec;
}

}  // namespace shardkeep::train
