// The part of a rule file that relates an architecture in transformers to Megatron's. Conditions,
// sizes and values are expressions, as text.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace shardkeep {

// One of Megatron's tensors, for each layer and expert, and those of transformers that make it up.
// A name that lacks "{layer}" or "{expert}", while the rule has it, has a leading dimension
// instead.
struct WeightRule {
  std::vector<std::string> names;  // Megatron's. Its layer specs differ, so there may be several.
  std::vector<std::string> hf;  // One for each part, or one that holds all. With none, it is zero.
  std::vector<std::string> tied;  // Second names in transformers.
  std::string when;

  std::string layers;
  std::vector<std::string> rows;  // Of each part.
  std::string columns;            // Empty for a vector.
  std::string groups;             // Megatron lays the parts group by group.
  bool is_transposed = false;     // In transformers.
  bool is_padded = false;         // In Megatron, as the vocabulary is.
  int64_t rotary_parts = 0;       // So many parts, from the first, are rotated by position.
};

using Assignments = std::map<std::string, std::string>;

// Classes of Megatron-Bridge or NeMo whose settings say all about what the model computes.
struct SettingsClasses {
  std::vector<std::string> names;   // Globs for the `_target_` in a YAML file.
  std::vector<std::string> stated;  // Settings whose default depends on the class.
};

// A condition that a model must meet for the rules to translate it.
struct Requirement {
  std::string condition;
  std::string origin;  // The rule file and the line that state it, such as "llama.toml:12".
};

struct Translation {
  std::string when;  // The arguments for which this is the architecture. Empty if there is none.
  std::vector<std::string> understands;  // Arguments that need not have their neutral value.
  std::vector<Requirement> args_must;    // What Megatron's arguments must meet.
  std::vector<Requirement> config_must;  // What config.json must meet.
  Assignments args;                      // From the configuration.
  Assignments config;  // From the arguments. A configuration that is given must agree with them.
  Assignments hints;   // Likewise, but it need not.
  // What a Megatron job needs beyond its flags, by the condition on the arguments.
  std::map<std::string, std::string> needs;
  std::vector<SettingsClasses> classes;
  std::vector<std::string> carried;  // Patterns of tensors that Megatron has no place for.
  std::vector<WeightRule> weights;

  // Further variables. Those in the rules for Megatron's own names serve all architectures, and so
  // do the conditions there.
  Assignments derived;
  Assignments derived_from_config;

  // Only in those rules.
  Assignments neutral;   // For arguments that change the arithmetic, the value that does not.
  Assignments doubtful;  // For arguments that a job may have ignored, the value that it then used.
  Assignments from_settings;          // The arguments, from the settings in a YAML file.
  std::vector<std::string> compared;  // Expressions on which arguments and settings must agree.
  Assignments flags;                  // The flags of Megatron-LM, from the arguments.
};

}  // namespace shardkeep
