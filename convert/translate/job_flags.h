// Tells the user how to start the Megatron-LM job that loads an export.
#pragma once

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "convert/rules/expression.h"
#include "convert/rules/rules.h"

namespace shardkeep {

// Tells the user, in a note, the flags with which Megatron-LM loads a checkpoint that holds
// `state`. They include the flags that build the model, unless its arguments come from a
// Megatron-LM job, whose own flags still apply. Does nothing if `state` has no arguments.
void NoteJobFlags(const Source& state, const Context& context);

// Gives the user a note for each of `translation.needs` whose condition holds for `variables`.
void NoteJobNeeds(const Translation& translation, const Variables& variables,
                  const Context& context);

}  // namespace shardkeep
