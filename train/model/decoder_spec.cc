#include "train/model/decoder_spec.h"

#include <map>

namespace shardkeep::train {

std::string DecoderSpec::AddTable(const std::string& module, int64_t rows, float deviation) {
  inventory.weights.push_back({module + ".weight", {rows, hidden}, 0, deviation});
  return inventory.weights.back().name;
}

Affine DecoderSpec::AddNorm(const std::string& module) {
  Affine names{module + ".weight", norm == NormKind::kLayer ? module + ".bias" : ""};
  inventory.weights.push_back({names.weight, {hidden}, 1});
  if (!names.bias.empty()) inventory.weights.push_back({names.bias, {hidden}});
  return names;
}

Affine DecoderSpec::AddLinear(const std::string& module, int64_t inputs, int64_t outputs, bool bias,
                              float deviation) {
  Affine names{module + ".weight", bias ? module + ".bias" : ""};
  inventory.weights.push_back(
      {names.weight, inputs_first ? Dims{inputs, outputs} : Dims{outputs, inputs}, 0, deviation});
  if (bias) inventory.weights.push_back({names.bias, {outputs}});
  return names;
}

void DecoderSpec::AddHead(bool tied, float deviation) {
  head = tied ? token_embedding : AddTable("lm_head", limits.vocab_size, deviation);
  if (tied) inventory.tied["lm_head.weight"] = head;
}

int64_t ReadLayerCount(ConfigReader& config, ConfigReader::Keys keys,
                       std::optional<int64_t> fallback) {
  const int64_t layers = config.Size(keys, fallback);
  for (const std::string_view key : keys) {
    if (layers > 10'000 && config.Has(key)) config.Refuse(key, "up to 10,000 layers");
  }
  return layers;
}

Nonlinearity ReadNonlinearity(ConfigReader& config, std::string_view key,
                              std::string_view fallback) {
  const std::map<std::string, Nonlinearity> functions = {
      {"gelu", Nonlinearity::kGelu},          {"gelu_new", Nonlinearity::kGeluTanh},
      {"gelu_fast", Nonlinearity::kGeluTanh}, {"gelu_pytorch_tanh", Nonlinearity::kGeluTanh},
      {"relu", Nonlinearity::kRelu},          {"silu", Nonlinearity::kSilu},
      {"swish", Nonlinearity::kSilu}};
  const auto found = functions.find(config.Text(key, fallback));
  if (found == functions.end()) {
    config.Refuse(key, "gelu, gelu_new, gelu_fast, gelu_pytorch_tanh, relu, silu and swish");
  }
  return found->second;
}

}  // namespace shardkeep::train
