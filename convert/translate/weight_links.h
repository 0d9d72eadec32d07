// Applies the weight rules of a rule file to the sizes of one model, which gives the links between
// its tensors in transformers and in Megatron.
#pragma once

#include <string>
#include <vector>

#include "ckpt/context.h"
#include "convert/translate/architecture.h"
#include "convert/translate/links.h"

namespace shardkeep {

// Returns the weight rules whose condition holds, with their names as `spelling` has them.
// `variables` are the arguments and what is derived from them.
std::vector<WeightRule> ActiveRules(const Rules& rules, const Spelling& spelling,
                                    const Variables& variables);

// Returns the forms in which Megatron stores the name `pattern`. The first is the usual one, in
// which layers and experts are stacked. In the others, the layers or both are numbered.
std::vector<std::string> MegatronForms(const std::string& pattern);

// Returns a name `pattern` of the rules as a message shows it, with "*" for each layer and expert.
std::string WithWildcards(const std::string& pattern);

// Returns the links from the tensors of transformers to Megatron's for `rule`. `form`, one of
// MegatronForms, names Megatron's tensors. If the rule has no tensor in transformers, the links
// start at an empty name. Throws Error (kInvalidArgument), naming `path`, if the model's sizes are
// missing or do not fit each other.
std::vector<Link> LinksOf(const WeightRule& rule, const std::string& form,
                          const Variables& variables, const std::string& path);

// Returns whether `table` has any of the tensors in which `links` start.
bool StartsIn(const std::vector<Link>& links, const SlotTable& table);

// Removes from `table` the tensors in which `links` start.
void EraseStarts(const std::vector<Link>& links, SlotTable& table);

// Throws Error (kInvalidArgument) if a tensor is left in the slots of `table`, since no rule has
// covered it. Also throws if weights are `missing`, unless `may_be_partial` turns that into a note.
void CheckComplete(const Source& source, const Rules& rules, const SlotTable& table,
                   const std::vector<std::string>& missing, bool may_be_partial,
                   const Context& context);

// Throws the Error (kInvalidArgument) for a model that lacks the weights `missing`. Its remedy is
// to allow an incomplete model.
[[noreturn]] void FailMissing(const Source& source, const std::vector<std::string>& missing);

}  // namespace shardkeep
