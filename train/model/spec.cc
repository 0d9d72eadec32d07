#include "train/model/spec.h"

#include <map>

namespace shardkeep::train {

std::string TransformerSpec::AddTable(const std::string& module, int64_t rows, float deviation) {
  schema.weights.push_back({module + ".weight", {rows, hidden}, 0, deviation});
  return schema.weights.back().name;
}

Affine TransformerSpec::AddNorm(const std::string& module) {
  Affine names{module + ".weight", norm == NormKind::kLayer ? module + ".bias" : ""};
  schema.weights.push_back({names.weight, {hidden}, 1});
  if (!names.bias.empty()) schema.weights.push_back({names.bias, {hidden}});
  return names;
}

Affine TransformerSpec::AddLinear(const std::string& module, int64_t inputs, int64_t outputs,
                                  bool bias, float deviation) {
  Affine names{module + ".weight", bias ? module + ".bias" : ""};
  schema.weights.push_back(
      {names.weight, inputs_first ? Dims{inputs, outputs} : Dims{outputs, inputs}, 0, deviation});
  if (bias) schema.weights.push_back({names.bias, {outputs}});
  return names;
}

void TransformerSpec::AddHead(const std::string& module, bool tied, float deviation) {
  head.weight = tied ? token_embedding : AddTable(module, limits.vocab_size, deviation);
  if (tied) schema.tied[module + ".weight"] = head.weight;
}

int64_t ReadLayerCount(ConfigReader& config, ConfigReader::Keys keys,
                       std::optional<int64_t> fallback) {
  const int64_t layers = config.Size(keys, fallback);
  for (const std::string_view key : keys) {
    if (layers > 10'000 && config.Has(key)) config.Refuse(key, "up to 10,000 layers");
  }
  return layers;
}

std::optional<Nonlinearity> FindNonlinearity(const std::string& name) {
  const std::map<std::string, Nonlinearity> functions = {
      {"gelu", Nonlinearity::kGelu},          {"gelu_new", Nonlinearity::kGeluTanh},
      {"gelu_fast", Nonlinearity::kGeluTanh}, {"gelu_pytorch_tanh", Nonlinearity::kGeluTanh},
      {"relu", Nonlinearity::kRelu},          {"silu", Nonlinearity::kSilu},
      {"swish", Nonlinearity::kSilu}};
  const auto found = functions.find(name);
  return found != functions.end() ? std::optional(found->second) : std::nullopt;
}

Nonlinearity ReadNonlinearity(ConfigReader& config, std::string_view key,
                              std::string_view fallback) {
  const std::optional<Nonlinearity> function = FindNonlinearity(config.Text(key, fallback));
  if (!function) {
    config.Refuse(key, "gelu, gelu_new, gelu_fast, gelu_pytorch_tanh, relu, silu and swish");
  }
  return *function;
}

}  // namespace shardkeep::train
