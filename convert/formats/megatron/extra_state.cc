#include "convert/formats/megatron/extra_state.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include "ckpt/model/value_codec.h"
#include "convert/containers/pickle/python.h"
#include "convert/model/megatron/arguments.h"
#include "convert/model/megatron/weights.h"

namespace shardkeep::megatron {
namespace {

// Returns the modules whose extra state is asked for along with the weight `name`.
std::vector<std::string> ModulesWithState(const std::string& name, bool for_engine) {
  // GPT drops its output layer's extra state. BERT, which is recognized by its head, does not.
  if (name == "lm_head.dense.weight") return {"output_layer", "lm_head.dense"};
  if (!name.ends_with(".weight") || name.starts_with("hf_extra.")) return {};
  const std::string module = name.substr(0, name.rfind('.'));
  const WeightKey key(name);
  const bool is_in_model = !key.stack.empty() || module == "decoder.final_layernorm" ||
                           module == "encoder.final_layernorm";
  if (for_engine && is_in_model && module.ends_with("layernorm")) return {module};
  const bool is_linear = key.stack.empty() ? module == "lm_head.output_layer"
                                           : key.path.find(".linear_") != std::string::npos;
  if (!is_linear) return {};
  // Older versions of Megatron-Core, such as 0.13, store the core attention's extra state too.
  if (for_engine && module.ends_with("_attention.linear_proj"))
    return {module, module.substr(0, module.rfind('.')) + ".core_attention"};
  return {module};
}

bool IsLaidOutByMegatron(const Source& source, const Value& args) {
  if (FindField(args, "hf_spelling") != nullptr || IsSet(args, "use_legacy_models")) return false;
  return StringOf(FindField(args, "transformer_impl")) == "local" ||
         std::ranges::any_of(source.objects(), [](const ObjectInfo& object) {
           return object.name.find(kExtraState) != std::string::npos;
         });
}

}  // namespace

void AddExtraStates(Derivation& derivation, const Value& args) {
  const Source& source = *derivation.base;
  const bool for_engine = !IsLaidOutByMegatron(source, args);
  const std::string none = EncodeValue(Value::List({Value()}));
  for (const TensorInfo& tensor : source.tensors()) {
    const size_t leading = WeightKey(tensor.name).leading_dims();
    if (tensor.shape.size() <= leading || tensor.size_bytes() == 0) continue;
    Dims grid = tensor.shape;
    grid.resize(leading);
    if (grid.empty()) grid = {1};
    if (ElementCount(grid) > kMaxParameters) continue;
    for (const std::string& module : ModulesWithState(tensor.name, for_engine)) {
      for (const Dims& position : Positions(grid)) {
        std::string name =
            ShardedObjectName(fmt::format("{}.{}", module, kExtraState), position, grid);
        if (!source.FindObject(name))
          derivation.objects.push_back({{std::move(name), false, std::ssize(none)}, 0, none});
      }
    }
  }
}

}  // namespace shardkeep::megatron
