// The contents of a rule file, which says how an architecture's tensors are divided among ranks,
// and what Megatron calls them. docs/rules.md describes the files.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "convert/rules/expected.h"
#include "convert/rules/translation.h"

namespace shardkeep {

// Says how the tensors that match `names` are divided among ranks.
struct TensorRule {
  enum class Stage : uint8_t { kFirst, kLast };

  struct TensorSplit {
    int dim = 0;
    // The number of equal tensors that are fused along `dim`. Each is split by itself.
    int64_t parts = 1;
    // The size, such as "heads", whose members must stay whole, or an empty string.
    std::string unit;
    bool shared = false;  // If true, ranks may outnumber the units, and then share them.
  };

  std::vector<std::string> names;  // Name patterns, with "{layer}" and "{expert}" for numbers.
  bool is_head = false;  // If true, the tensor is in a head, so its name lacks the base prefix.
  Stage stage = Stage::kFirst;  // The pipeline stage of a tensor that belongs to no layer.
  std::optional<TensorSplit> tp;
  std::optional<int> expert_dim;  // The dimension that counts experts, if one tensor stacks them.
  // The condition on the configuration under which the rule applies, or an empty string.
  std::string when;
};

// The rule that a tensor's name matches, and what the name says beyond it.
struct RuleMatch {
  const TensorRule* rule = nullptr;
  std::string wrapper;  // The prefix before the model's own name, such as "optimizer.exp_avg.".
  std::optional<int64_t> layer;
  std::optional<int64_t> expert;
  // These are true if the name lacks the layer's or the expert's number, so that the tensor has a
  // leading dimension for it. Layers come first, and the rule's dimensions count from after both.
  bool stacks_layers = false;
  bool stacks_experts = false;
};

struct Rules {
  std::string name;
  std::vector<std::string> model_types;
  // The component that a model with a head puts before its base model's names.
  std::string base_prefix;
  // For each size, the keys of config.json that may hold it, in order.
  std::map<std::string, std::vector<std::string>> sizes;
  std::vector<TensorRule> tensors;
  // If true, a name may lack a layer's or an expert's number, and the tensor then has a leading
  // dimension for it.
  bool stacks = false;
  ExpectedWeights expected;
  Translation megatron;

  // Returns the rule for `tensor_name`, which may have any prefix, or nothing if no rule matches.
  // The match with the shortest prefix wins, and then the first rule. The name of optimizer state
  // may have any suffix too.
  std::optional<RuleMatch> Match(std::string_view tensor_name,
                                 bool is_optimizer_state = false) const;
};

// Parses the `text` of a rule file. Throws Error (kInvalidArgument), naming `origin` and the line,
// if it is not valid.
Rules ParseRules(std::string_view text, const std::string& origin);

// These return the rules that are built into the library: parsed, or as the text of each file by
// its name.
const std::vector<Rules>& BuiltinRules();
const std::map<std::string, std::string_view>& BuiltinRuleFiles();

// Returns the built-in rules for Megatron's own names, which serve any architecture.
const Rules& MegatronRules();

// Returns whether `pattern`, which may have "{layer}" and "{expert}", matches all of `name`.
bool MatchesPattern(std::string_view pattern, std::string_view name);

}  // namespace shardkeep
