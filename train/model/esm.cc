#include <cmath>

#include <fmt/core.h>

#include "train/data/proteins.h"
#include "train/model/spec.h"
#include "train/state/untrained_tensors.h"

namespace shardkeep::train {
namespace {

void RequireEsm2(ConfigReader& config, int64_t vocab_size) {
  if (config.Text("position_embedding_type", "absolute") != "rotary") {
    config.Refuse("position_embedding_type", "only ESM-2's rotary positions");
  }
  if (config.Text("hidden_act", "gelu") != "gelu") config.Refuse("hidden_act", "only gelu");
  config.RequireOff({"emb_layer_norm_before", "is_decoder", "is_folding_model"});
  constexpr std::string_view kVocabulary = "only ESM-2's vocabulary of 33 tokens";
  if (vocab_size < kProteinTokens) config.Refuse("vocab_size", kVocabulary);
  for (const auto& [key, id] :
       {std::pair{"pad_token_id", kProteinPad}, std::pair{"mask_token_id", kMaskedResidue}}) {
    if (config.Integer(key).value_or(id) != id) config.Refuse(key, kVocabulary);
  }
  config.Ignore({"classifier_dropout", "esmfold_config", "vocab_list"});
}

// Adds a LayerNorm under `prefix`. Some versions of transformers save its weights under
// TensorFlow's names, gamma and beta.
Affine AddEsmNorm(TransformerSpec& spec, const std::string& prefix) {
  Affine norm = spec.AddNorm(prefix + "LayerNorm");
  spec.schema.tied[prefix + "LayerNorm.gamma"] = norm.weight;
  spec.schema.tied[prefix + "LayerNorm.beta"] = norm.bias;
  return norm;
}

// Adds the tensors that ESM-2 stores and does not train. The rotary frequencies come from
// `checkpoint` if it has them, since the published models were trained with frequencies rounded to
// FP16. The contact head is fitted after training, and has no part in the loss.
void AddUntrained(TransformerSpec& spec, double theta, const Source* checkpoint) {
  std::vector<float> frequencies;
  for (int64_t i = 0; i < spec.head_size; i += 2) {
    frequencies.push_back(1 / std::pow(static_cast<float>(theta),
                                       static_cast<float>(i) / static_cast<float>(spec.head_size)));
  }
  const int64_t layers = std::ssize(spec.stacks.front().blocks);
  std::vector<UntrainedTensor>& untrained = spec.schema.untrained;
  // Each layer gets its own copy, since that is the form that both transformers 4 and 5 read.
  for (int64_t i = 0; i < layers; ++i) {
    untrained.push_back(
        {fmt::format("esm.encoder.layer.{}.attention.self.rotary_embeddings.inv_freq", i),
         {std::ssize(frequencies)},
         "*rotary_embeddings.inv_freq",
         frequencies,
         true});
  }
  for (const auto& [part, shape] :
       {std::pair{"weight", Dims{1, layers * spec.heads}}, std::pair{"bias", Dims{1}}}) {
    const std::string name = fmt::format("contact_head.regression.{}", part);
    untrained.push_back({"esm." + name, shape, "*" + name, std::vector<float>(shape.back())});
  }
  if (checkpoint != nullptr) ReadUntrained(*checkpoint, spec.schema);
  spec.rotary_frequencies = spec.schema.untrained.front().values;
}

}  // namespace

// Keys that are absent get the defaults of transformers' EsmConfig.
TransformerSpec DescribeEsm(ConfigReader& config, const Source* checkpoint) {
  TransformerSpec spec;
  const int64_t vocab_size = config.Size({"vocab_size"}, kProteinTokens);
  RequireEsm2(config, vocab_size);
  spec.limits = {vocab_size, config.Size({"max_position_embeddings"}, 1026), kAnyLength};
  spec.task = {.kind = Task::Kind::kMaskedResidues, .pad_id = kProteinPad};
  spec.hidden = config.Size({"hidden_size"}, 768);
  spec.heads = spec.kv_heads = config.Size({"num_attention_heads"}, 12);
  if (spec.hidden % (2 * spec.heads) != 0) {
    config.Refuse("num_attention_heads",
                  fmt::format("numbers that divide hidden_size, {}, into even parts", spec.hidden));
  }
  spec.head_size = spec.hidden / spec.heads;
  spec.norm = NormKind::kLayer;
  spec.norm_epsilon = static_cast<float>(config.Number("layer_norm_eps", 1e-12));
  spec.activation.function = Nonlinearity::kGelu;
  spec.dropout.attention = config.Rate("attention_probs_dropout_prob", 0.1F);
  spec.dropout.residual = config.Rate("hidden_dropout_prob", 0.1F);
  spec.padding_id = config.Integer("pad_token_id");
  spec.token_dropout = config.Flag("token_dropout", false);

  const int64_t hidden = spec.hidden;
  const int64_t inner = config.Size({"intermediate_size"}, 3072);
  const auto deviation = static_cast<float>(config.Number("initializer_range", 0.02));
  const auto linear = [&](const std::string& module, int64_t inputs, int64_t outputs) {
    return spec.AddLinear(module, inputs, outputs, true, deviation);
  };
  spec.token_embedding = spec.AddTable("esm.embeddings.word_embeddings", vocab_size, deviation);
  StackSpec& stack = spec.stacks.emplace_back(StackSpec{.causal = false});
  for (int64_t i = 0, layers = ReadLayerCount(config, {"num_hidden_layers"}, 12); i < layers; ++i) {
    const std::string layer = fmt::format("esm.encoder.layer.{}.", i);
    BlockSpec& block = stack.blocks.emplace_back();
    for (const char* part : {"query", "key", "value"}) {
      block.attention.inputs.push_back(linear(layer + "attention.self." + part, hidden, hidden));
    }
    block.attention.output = linear(layer + "attention.output.dense", hidden, hidden);
    block.attention.norm = AddEsmNorm(spec, layer + "attention.");
    block.feed_forward.inputs = {linear(layer + "intermediate.dense", hidden, inner)};
    block.feed_forward.output = linear(layer + "output.dense", inner, hidden);
    block.feed_forward.norm = AddEsmNorm(spec, layer);
    block.attention_scale = 1 / std::sqrt(static_cast<float>(spec.head_size));
  }
  stack.final_norm = spec.AddNorm("esm.encoder.emb_layer_norm_after");
  spec.head.bias = "lm_head.bias";
  spec.schema.weights.push_back({spec.head.bias, {vocab_size}});
  spec.transform = linear("lm_head.dense", hidden, hidden);
  spec.transform_norm = spec.AddNorm("lm_head.layer_norm");
  spec.AddHead("lm_head.decoder", config.Flag("tie_word_embeddings", true), deviation);
  spec.fp32_grads = {spec.token_embedding};

  // The published checkpoints have a table of positions, which no rotary model reads.
  ModelSchema& schema = spec.schema;
  schema.buffers = {"*contact_head.regression.*", "*embeddings.position_embeddings.weight"};
  schema.buffers.insert(schema.buffers.end(),
                        {"*rotary_embeddings.inv_freq", "*embeddings.position_ids"});
  schema.files = {{"vocab.txt", ProteinVocabularyFile()},
                  {"tokenizer_config.json", "{\"tokenizer_class\": \"EsmTokenizer\"}\n"}};
  AddUntrained(spec, config.Number("rope_theta", 10000), checkpoint);
  return spec;
}

}  // namespace shardkeep::train
