// Tells the user how to start the Megatron-LM job that loads an export.
#pragma once

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "convert/rules/expression.h"
#include "convert/rules/rules.h"

namespace shardkeep {

// Notes the flags for a checkpoint that holds `state`. They include those of the model, unless its
// arguments come from a Megatron-LM job, whose own flags still apply.
void NoteJobFlags(const Source& state, const Context& context);

// Notes those of the translation's `needs` that apply to these arguments.
void NoteJobNeeds(const Translation& translation, const Variables& variables,
                  const Context& context);

}  // namespace shardkeep
