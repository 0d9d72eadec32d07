#include "train/model/families.h"

#include <algorithm>
#include <array>
#include <utility>

#include <fmt/core.h>

#include "ckpt/base/text.h"
#include "convert/model/config.h"
#include "convert/rules/rules.h"
#include "train/model/transformer.h"

namespace shardkeep::train {
namespace {

struct Family {
  // The name of the built-in rule file, which lists the family's model types.
  std::string_view rules;
  TransformerSpec (*describe)(ConfigReader&, const Source*);
  std::string_view task;  // The ending of the names of transformers' classes for the family's task.
  std::array<std::string_view, 3> dropout_keys;
};

constexpr std::array kFamilies = {
    Family{"gpt2", DescribeGpt2, "ForCausalLM", {"embd_pdrop", "attn_pdrop", "resid_pdrop"}},
    Family{"llama", DescribeLlama, "ForCausalLM", {"attention_dropout"}},
    Family{"t5", DescribeT5, "ForConditionalGeneration", {"dropout_rate"}},
    Family{
        "esm", DescribeEsm, "ForMaskedLM", {"hidden_dropout_prob", "attention_probs_dropout_prob"}},
};

const Rules& RulesOf(const Family& family) {
  return *std::ranges::find(BuiltinRules(), family.rules, &Rules::name);
}

void CheckCommonOptions(ConfigReader& config, const Family& family) {
  config.RequireOff({"add_cross_attention", "pruned_heads", "quantization_config"});
  for (const std::string& name : config.Texts("architectures")) {
    if (name.find("For") != std::string::npos && !name.ends_with(family.task)) {
      config.Refuse("architectures", "only language models");
    }
  }
  for (const char* name :
       {"AutoModelForCausalLM", "AutoModelForMaskedLM", "AutoModelForSeq2SeqLM"}) {
    if (config.Section("auto_map").Has(name)) {
      config.Refuse("auto_map", "only models that transformers has built in");
    }
  }
  // These keys describe the file, a tokenizer, generation, or a task with another head.
  config.Ignore({"_name_or_path",
                 "_attn_implementation_autoset",
                 "transformers_version",
                 "transformers_weights",
                 "transformers.js_config",
                 "dtype",
                 "torch_dtype",
                 "bos_token_id",
                 "eos_token_id",
                 "pad_token_id",
                 "tokenizer_class",
                 "use_cache",
                 "do_sample",
                 "max_length",
                 "task_specific_params",
                 "gradient_checkpointing",
                 "output_past",
                 "id2label",
                 "label2id",
                 "_num_labels"});
}

// Checks that two keys which any configuration may have agree with the `spec` that the family has
// made of the other keys.
void CheckShape(ConfigReader& config, const TransformerSpec& spec) {
  const bool has_encoder = spec.stacks.size() > 1;
  if (config.Flag("is_encoder_decoder", has_encoder) != has_encoder) {
    config.Refuse("is_encoder_decoder", has_encoder ? "this model only with both halves"
                                                    : "this model only without an encoder");
  }
  const bool causal = spec.stacks.back().causal;
  if (config.Flag("is_causal", causal) != causal) {
    config.Refuse("is_causal", causal ? "only causal attention" : "only bidirectional attention");
  }
}

}  // namespace

std::unique_ptr<Architecture> ReadArchitecture(std::string_view config_text,
                                               const std::string& origin, const Source* checkpoint,
                                               std::optional<float> dropout,
                                               const Context& context) {
  ModelConfig parsed = ParseModelConfig(config_text, origin);
  std::vector<std::string> model_types;
  for (const Family& family : kFamilies) {
    const Rules& rules = RulesOf(family);
    model_types.insert(model_types.end(), rules.model_types.begin(), rules.model_types.end());
    if (std::ranges::count(rules.model_types, parsed.model_type) == 0) continue;

    for (const std::string_view key : family.dropout_keys) {
      if (dropout && !key.empty()) parsed.values[std::string(key)] = double{*dropout};
    }
    ConfigReader config(std::move(parsed.values), origin);
    config.Ignore({"model_type"});
    CheckCommonOptions(config, family);
    TransformerSpec spec;
    context.group().OnAll([&] { spec = family.describe(config, checkpoint); });
    CheckShape(config, spec);
    spec.schema.rules = &rules;
    if (const std::vector<std::string> unknown = config.UnknownKeys(); !unknown.empty()) {
      context.Warn(fmt::format("{}: these are no options of {}, and have no effect: {}", origin,
                               Quoted(parsed.model_type), QuotedList(unknown)));
    }
    return MakeTransformer(std::move(spec));
  }
  std::string supported;
  for (const std::string& type : model_types) supported += (supported.empty() ? "" : ", ") + type;
  ConfigReader(std::move(parsed.values), origin).Refuse("model_type", supported);
}

}  // namespace shardkeep::train
