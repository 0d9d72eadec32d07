// Which rules fit a model, and what its arguments are as a configuration, and the reverse. Messages
// name `path`.
#pragma once

#include <string>
#include <vector>

#include "convert/translate/arguments.h"

namespace shardkeep {

// How a model in transformers was written, where there is a choice. It travels in the arguments.
struct Spelling {
  static constexpr const char* kArgument = kSpellingArgument;

  bool has_base_prefix = true;
  bool head_differs = false;        // From the embedding, though the configuration ties them.
  std::vector<std::string> names;   // The first pattern of each rule that applied.
  std::vector<std::string> copies;  // The tied names that were there.

  static Spelling In(const Variables& args);
  Value ToValue() const;

  // A name or pattern of the rules, as the model has it.
  std::string Of(const std::string& name, const Rules& rules) const;
};

// Both return the built-in rules that can express a model with these arguments. If there are none,
// the first returns null, and the second throws Error (kUnsupported) with the reason.
const Rules* RulesThatFit(const Variables& args);
const Rules& ChooseRules(const Variables& args, const std::string& path);

// Throws Error (kUnsupported) if the rules do not describe what such a model computes.
void CheckArgs(const Rules& rules, const Variables& args, const std::string& path);

// Throws Error (kUnsupported) if Megatron has no arguments for this configuration.
Variables ArgsFromConfig(const Rules& rules, const ModelConfig& config, const Spelling& spelling,
                         const std::string& path);

Variables ConfigFromArgs(const Rules& rules, const Variables& args);

// Throws Error (kUnsupported) unless the rules list the configuration's model type.
void CheckModelType(const Rules& rules, const ModelConfig& config, const std::string& path);

// Throws Error (kInvalidArgument) if the job may have ignored an argument that changes the model.
void CheckNotInDoubt(const Rules& rules, const Variables& args, const std::string& path);

// Returns the stored arguments, in which the doubtful ones are as `configured` decides. Throws
// Error (kInvalidArgument) if the two describe different models however that is decided.
Variables ReadingThatAgrees(const Rules& rules, const Variables& stored,
                            const Variables& configured, const std::string& path);

}  // namespace shardkeep
