// Makes Megatron's stored arguments available as the variables of rule files.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "convert/model/config.h"
#include "convert/rules/rules.h"

namespace shardkeep {

inline constexpr const char* kArgsObject = "args";
// Arguments that Shardkeep made have one of these two. The first is set if they come from a
// config.json. The second holds the name of the YAML file that they come from.
inline constexpr const char* kSpellingArgument = "hf_spelling";
inline constexpr const char* kSettingsArgument = "settings_file";
inline constexpr const char* kWordEmbeddings = "embedding.word_embeddings.weight";

// Returns the arguments in the object "args" of `source`, or nothing unless it has one that
// describes a Megatron model.
std::optional<Variables> ReadArgs(const Source& source);

// Returns `args` as the argparse.Namespace that Megatron stores.
Value ArgsObject(const Variables& args);

// Returns whether Megatron-LM stored `args` as it parsed them from its command line. Its job may
// then have ignored some.
bool AreFromCommandLine(const Variables& args);

// Returns where `args` come from, for a message: a YAML file's name, or "the stored arguments".
std::string OriginOf(const Variables& args);

// Returns whether `value` is None, or the value that [megatron.neutral] has for the argument
// `name`. Such a value does not change what the model computes.
bool IsNeutral(const std::string& name, const Value& value);

// Returns the value of each expression in `assignments`, under its name.
Variables EvaluateAll(const Assignments& assignments, const Variables& variables);

// Returns `args` together with the variables that megatron.toml and `translation` derive from them.
Variables WithDerived(Variables args, const Translation& translation = {});

// Returns `args` with what the tensors of `source` show: "modules", which lists the first
// components of their names, and "padded_vocab_size", which is the embedding's real number of rows.
Variables WithFactsOf(const Source& source, Variables args);

// Returns the value of `expression`, which is one of the model's sizes. Throws Error
// (kInvalidArgument), naming `path`, unless it is an integer from 1 to `most`.
int64_t SizeOf(std::string_view expression, const Variables& variables, int64_t most,
               const std::string& path);

// Returns the number of rows to which Megatron pads a vocabulary of `size` tokens, for `tp`
// tensor-parallel ranks.
int64_t PaddedVocabulary(int64_t size, const Variables& args, int64_t tp, const std::string& path);

// Returns the stored arguments of `source` as a ModelConfig, which PlaceTensors needs to cut
// tensors that have Megatron's names.
ModelConfig ArgsAsConfig(const Source& source);

}  // namespace shardkeep
