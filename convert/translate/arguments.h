// Megatron's stored arguments, as the variables of rule files.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "convert/model/config.h"
#include "convert/rules/rules.h"

namespace shardkeep {

inline constexpr const char* kArgsObject = "args";
// Only arguments that Shardkeep made have one of these: the first if they come from a config.json,
// and the second, which holds the file's name, if they come from a YAML file.
inline constexpr const char* kSpellingArgument = "hf_spelling";
inline constexpr const char* kSettingsArgument = "settings_file";
inline constexpr const char* kWordEmbeddings = "embedding.word_embeddings.weight";

// Empty unless the source has an object "args" that describes a Megatron model.
std::optional<Variables> ReadArgs(const Source& source);
Value ArgsObject(const Variables& args);

// Whether Megatron-LM stored them as it parsed them, so that its job may have ignored some.
bool AreFromCommandLine(const Variables& args);

// Says where the arguments come from, for a message.
std::string OriginOf(const Variables& args);

// Whether `value` is None or the one that [megatron.neutral] has for the argument `name`.
bool IsNeutral(const std::string& name, const Value& value);

Variables EvaluateAll(const Assignments& assignments, const Variables& variables);

// The arguments, and what the rules for Megatron's names and `translation` derive from them.
Variables WithDerived(Variables args, const Translation& translation = {});

// What the stored tensors add to the arguments: "modules", the first parts of their names, and the
// true "padded_vocab_size".
Variables WithFactsOf(const Source& source, Variables args);

// Throws Error (kInvalidArgument), naming `path`, unless it is from 1 to `most`.
int64_t SizeOf(std::string_view expression, const Variables& variables, int64_t most,
               const std::string& path);

// The rows that Megatron gives a vocabulary of that size.
int64_t PaddedVocabulary(int64_t size, const Variables& args, int64_t tp, const std::string& path);

// The arguments in the place of a configuration, for placing Megatron's tensors.
ModelConfig ArgsAsConfig(const Source& source);

}  // namespace shardkeep
