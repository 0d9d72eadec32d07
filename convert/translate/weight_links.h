// What the rules for weights mean at the sizes of one model.
#pragma once

#include <string>
#include <vector>

#include "ckpt/context.h"
#include "convert/translate/architecture.h"
#include "convert/translate/links.h"

namespace shardkeep {

// Those whose condition holds. `variables` are the arguments and what is derived from them.
std::vector<WeightRule> ActiveRules(const Rules& rules, const Spelling& spelling,
                                    const Variables& variables);

// The ways in which Megatron writes a pattern. The first is the usual one, with layers and experts
// stacked; in the others they are numbered.
std::vector<std::string> MegatronForms(const std::string& pattern);

// Returns a name `pattern` of the rules as a message shows it, with "*" for each layer and expert.
std::string WithWildcards(const std::string& pattern);

// From transformers' tensors to Megatron's, which are named by `form`. For a rule without any of
// the former, the links start nowhere.
std::vector<Link> LinksOf(const WeightRule& rule, const std::string& form,
                          const Variables& variables, const std::string& path);

// Whether `table` has anything where the links start.
bool StartsIn(const std::vector<Link>& links, const SlotTable& table);
void EraseStarts(const std::vector<Link>& links, SlotTable& table);

// Throws Error (kInvalidArgument) for whatever is left in the slots of `table`, and for `missing`
// weights unless `may_be_partial`.
void CheckComplete(const Source& source, const Rules& rules, const SlotTable& table,
                   const std::vector<std::string>& missing, bool may_be_partial,
                   const Context& context);

// Throws Error (kInvalidArgument), which names the weights and --allow-incomplete.
[[noreturn]] void FailMissing(const Source& source, const std::vector<std::string>& missing);

}  // namespace shardkeep
