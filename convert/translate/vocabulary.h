// Tells a Megatron model's real vocabulary from the padding of its embedding.
#pragma once

#include <cstdint>
#include <optional>

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "convert/rules/expression.h"

namespace shardkeep {

// Returns how many rows of a Megatron model's embedding are tokens and not padding. Rows are kept
// unless the arguments, the tokenizer or `configured`, the vocab_size of a configuration, show them
// to be padding. Throws Error (kInvalidArgument) if the tokenizer has more tokens than there are
// rows.
int64_t TokensOf(const Source& source, const Variables& args, std::optional<int64_t> configured,
                 const Context& context);

}  // namespace shardkeep
