// Which rules fit a model, and what its arguments are as a configuration, and the reverse. Messages
// name `path`.
#pragma once

#include <string>
#include <vector>

#include "convert/translate/arguments.h"

namespace shardkeep {

// How a model in transformers was written, where there is a choice. It travels in the arguments.
struct Spelling {
  static constexpr const char* kArgument = "hf_spelling";

  bool has_base_prefix = true;
  bool head_differs = false;        // From the embedding, though the configuration ties them.
  std::vector<std::string> names;   // The first pattern of each rule that applied.
  std::vector<std::string> copies;  // The tied names that were there.

  static Spelling In(const Variables& args);
  Value ToValue() const;

  // A name or pattern of the rules, as the model has it.
  std::string Of(const std::string& name, const Rules& rules) const;
};

// The built-in rules that can express a model with these arguments.
const Rules& ChooseRules(const Variables& args, const std::string& path);

// Throws Error (kUnsupported) if the rules do not describe what such a model computes.
void CheckArgs(const Rules& rules, const Variables& args, const std::string& path);

// Throws Error (kUnsupported) if Megatron has no arguments for this configuration.
Variables ArgsFromConfig(const Rules& rules, const ModelConfig& config, const Spelling& spelling,
                         const std::string& path);

Variables ConfigFromArgs(const Rules& rules, const Variables& args);

// Throws Error (kInvalidArgument) unless stored arguments and those made from a configuration
// describe one model.
void CheckSameModel(const Rules& rules, const Variables& stored, const Variables& configured,
                    const std::string& path);

}  // namespace shardkeep
