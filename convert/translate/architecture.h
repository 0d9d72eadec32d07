// Chooses the rules that fit a model, and turns Megatron's arguments into a transformers
// configuration and back. Error messages start with the argument `path`. CheckArgs, ArgsFromConfig
// and CheckModelType also throw Error (kInvalidArgument) if `rules` have no [[megatron.weights]].
#pragma once

#include <string>
#include <vector>

#include "convert/translate/arguments.h"

namespace shardkeep {

// Records how a transformers model's weights were named, where there is a choice. It is stored
// among Megatron's arguments, so that a translation back restores the same names.
struct Spelling {
  static constexpr const char* kArgument = kSpellingArgument;

  bool has_base_prefix = true;
  // True if the head differs from the embedding, although the configuration ties them.
  bool head_differs = false;
  std::vector<std::string> names;  // The first transformers name pattern of each rule that applied.
  std::vector<std::string> copies;  // The second names of tied weights that were stored.

  // Returns the spelling that `args` record, or the default if they record none.
  static Spelling In(const Variables& args);
  Value ToValue() const;

  // Returns `name`, a name or pattern of `rules`, as this model spells it: without the base prefix
  // if the model had none.
  std::string Of(const std::string& name, const Rules& rules) const;
};

// Both return the built-in rules that can express a model with these arguments. If there are none,
// the first returns null, and the second throws Error (kUnsupported) with the reason.
const Rules* RulesThatFit(const Variables& args);
const Rules& ChooseRules(const Variables& args, const std::string& path);

// Throws Error (kUnsupported) if `rules` cannot express what a model with these `args` computes.
void CheckArgs(const Rules& rules, const Variables& args, const std::string& path);

// Returns Megatron's arguments for the model that `config` describes. Throws Error (kUnsupported)
// if no arguments can express it.
Variables ArgsFromConfig(const Rules& rules, const ModelConfig& config, const Spelling& spelling,
                         const std::string& path);

// Returns the settings of the config.json that describes a model with these `args`.
Variables ConfigFromArgs(const Rules& rules, const Variables& args);

// Throws Error (kUnsupported) unless the rules list the configuration's model type.
void CheckModelType(const Rules& rules, const ModelConfig& config, const std::string& path);

// Throws Error (kInvalidArgument) if the job may have ignored one of `args` that changes the model.
// Those arguments are listed under [megatron.doubtful].
void CheckNotInDoubt(const Rules& rules, const Variables& args, const std::string& path);

// Returns the `stored` arguments, in which each one that the job may have ignored has the value
// that agrees with `configured`, the arguments from a config.json. Throws Error (kInvalidArgument)
// if the two describe different models whichever values are chosen.
Variables ReadingThatAgrees(const Rules& rules, const Variables& stored,
                            const Variables& configured, const std::string& path);

}  // namespace shardkeep
