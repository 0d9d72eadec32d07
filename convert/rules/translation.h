// The part of a rule file that relates an architecture in transformers to Megatron's. Conditions,
// sizes and values are expressions, as text.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace shardkeep {

// Says which tensors of transformers make up one of Megatron's, in each layer and expert. If the
// rule has "{layer}" or "{expert}" but one of its names lacks it, that tensor has a leading
// dimension for it instead.
struct WeightRule {
  // Megatron's names for the tensor. There may be several, since its layer specs differ.
  std::vector<std::string> names;
  // The names in transformers: one for each part, or one for a tensor that holds all parts. If
  // there is none, Megatron's tensor is all zeros.
  std::vector<std::string> hf;
  std::vector<std::string> tied;  // The second names that transformers has for the same weight.
  std::string when;

  std::string layers;
  std::vector<std::string> rows;  // The number of rows of each part.
  std::string columns;            // The number of columns, or an empty string for a vector.
  std::string groups;  // The number of groups in which Megatron interleaves the parts' rows.
  bool is_transposed = false;  // If true, transformers stores the matrix transposed.
  bool is_padded = false;      // If true, Megatron pads the rows, as it does for the vocabulary.
  // The number of parts, from the first, to which rotary position embeddings apply.
  int64_t rotary_parts = 0;
};

// Expressions, each under the name of the variable that it computes.
using Assignments = std::map<std::string, std::string>;

// Classes of Megatron-Bridge or NeMo for which the settings in the YAML file fully determine what
// the model computes.
struct SettingsClasses {
  std::vector<std::string> names;  // Globs that match the `_target_` in the YAML file.
  // The settings that the file must state, because their default depends on the class.
  std::vector<std::string> stated;
};

// A condition that a model must meet for the rules to translate it.
struct Requirement {
  std::string condition;
  std::string origin;  // The rule file and the line that state it, such as "llama.toml:12".
};

// The [megatron] table of a rule file.
struct Translation {
  // The condition on Megatron's arguments under which a model has this architecture. It is empty if
  // the rule file states none.
  std::string when;
  // The arguments that these rules handle, and that may therefore differ from their `neutral`
  // value.
  std::vector<std::string> understands;
  std::vector<Requirement> args_must;    // What Megatron's arguments must meet.
  std::vector<Requirement> config_must;  // What config.json must meet.
  Assignments args;                      // Megatron's arguments, computed from config.json.
  // The settings of config.json, computed from the arguments. A configuration that the user gives
  // must agree with them.
  Assignments config;
  // Other settings of config.json, with which a given configuration need not agree.
  Assignments hints;
  // Notes on what a Megatron job needs beyond its flags, each by the condition on the arguments
  // under which it applies.
  std::map<std::string, std::string> needs;
  std::vector<SettingsClasses> classes;
  // Name patterns of tensors that Megatron has no place for, and that travel under kCarriedPrefix.
  std::vector<std::string> carried;
  std::vector<WeightRule> weights;

  // Extra variables, computed from the arguments and from config.json. Those in megatron.toml
  // serve all architectures, and so do the requirements in that file.
  Assignments derived;
  Assignments derived_from_config;

  // The remaining fields are used only in megatron.toml.

  // Each argument that can change what the model computes has its neutral value here.
  Assignments neutral;
  // Each argument that a job may have ignored has the value here that the job then used.
  Assignments doubtful;
  Assignments from_settings;  // The arguments, computed from the settings in a YAML file.
  // Expressions on which stored arguments and a YAML file must agree, where both give a value.
  std::vector<std::string> compared;
  Assignments flags;  // The flags of Megatron-LM, computed from the arguments.
};

}  // namespace shardkeep
