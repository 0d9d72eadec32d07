// How an architecture's tensors are divided among ranks, and what Megatron calls them.
// docs/rules.md describes the files.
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

struct TensorRule {
  enum class Stage : uint8_t { kFirst, kLast };

  struct TensorSplit {
    int dim = 0;
    int64_t parts = 1;    // Equal tensors fused along `dim`, each of which is split.
    std::string unit;     // The size, such as "heads", whose members must stay whole; or empty.
    bool shared = false;  // Ranks may outnumber the units, and then share them.
  };

  std::vector<std::string> names;  // Patterns, with "{layer}" and "{expert}" for numbers.
  bool is_head = false;            // Its name does not have the base prefix.
  Stage stage = Stage::kFirst;     // Where it has no layer.
  std::optional<TensorSplit> tp;
  std::optional<int> expert_dim;  // For experts that are stacked in one tensor.
  std::string when;               // A condition on the configuration, or empty.
};

struct RuleMatch {
  const TensorRule* rule = nullptr;
  std::string wrapper;  // What stands before the model's own name, such as "optimizer.exp_avg.".
  std::optional<int64_t> layer;
  std::optional<int64_t> expert;
  // Where a number is absent. Layers come first, and the rule's dimensions count from after these.
  bool stacks_layers = false;
  bool stacks_experts = false;
};

struct Rules {
  std::string name;
  std::vector<std::string> model_types;
  std::string base_prefix;  // The component that a model with a head puts before the rest.
  // For each size, the keys of config.json that may hold it, in order.
  std::map<std::string, std::vector<std::string>> sizes;
  std::vector<TensorRule> tensors;
  bool stacks = false;  // A name may lack a number, and the tensor has a leading dimension instead.
  ExpectedWeights expected;
  Translation megatron;

  // Finds the rule for a weight under any prefix, or for its optimizer state under any suffix too.
  std::optional<RuleMatch> Match(std::string_view tensor_name,
                                 bool is_optimizer_state = false) const;
};

// Throws Error (kInvalidArgument), naming `origin` and the line.
Rules ParseRules(std::string_view text, const std::string& origin);

// Those that are built in.
const std::vector<Rules>& BuiltinRules();
const std::map<std::string, std::string_view>& BuiltinRuleFiles();

// Those for Megatron's own names, which serve any architecture.
const Rules& MegatronRules();

// Whether `pattern`, which may have "{layer}" and "{expert}", matches all of `name`.
bool MatchesPattern(std::string_view pattern, std::string_view name);

}  // namespace shardkeep
