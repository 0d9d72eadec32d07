// Megatron's stored arguments, as the variables of rule files.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "convert/hf/config.h"
#include "convert/rules/rules.h"

namespace shardkeep {

inline constexpr const char* kArgsObject = "args";
inline constexpr const char* kWordEmbeddings = "embedding.word_embeddings.weight";

// Empty unless the source has an object "args" that describes a Megatron model.
std::optional<Variables> ReadArgs(const Source& source);
Value ArgsObject(const Variables& args);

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
