// The steps of a conversion or a comparison that translate between Megatron's names and those of
// transformers. Each decides from the target `format` and the `options` whether it applies.
// `original` is the source as it was before it was filtered.
#pragma once

#include <utility>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "convert/convert.h"

namespace shardkeep {

// Returns whether a "model." before the names may be the key under which a training state keeps its
// model. It is not if the user renames that prefix.
bool HasTrainingWrapper(const Source& original, const ConvertOptions& options);

// Prepares `source` before it is filtered. Reads Megatron's YAML settings and names the buckets of
// its optimizer, if the conversion needs that. Puts the master weights in the weights' place, if
// `options` ask for them.
SourcePtr WithStateNamed(SourcePtr source, Format format, const ConvertOptions& options,
                         const Context& context);

// Returns `filtered` with its remainders joined with their weights to master weights, if the target
// stores master weights or the weights are about to be cast or translated. The user gets a note if
// they are joined, and also if they are left out. Throws Error (kInvalidArgument) if they must be
// joined and their weights are not there.
SourcePtr WithRemaindersSettled(const Source& original, SourcePtr filtered, Format format,
                                const ConvertOptions& options, const Context& context);

// Returns `filtered` with the arguments and the iteration of a Megatron checkpoint put back, if the
// conversion needs them and the user has not excluded them.
SourcePtr WithArgsOf(const Source& original, SourcePtr filtered, Format format,
                     const ConvertOptions& options);

// Returns `source` under the names that `format` or `options` ask for, or as it is if they ask for
// none.
SourcePtr Translated(const Source& original, SourcePtr source, Format format,
                     const ConvertOptions& options, const Context& context);

// Prepares `a` and `b` for a comparison. If one has Megatron's names and the other has a
// config.json and other names, returns their tensors under the latter's names, with a note. If both
// have Megatron's names, it names the optimizer's buckets of one where the other has named state.
// Otherwise, and if the translation fails, returns both as they are.
std::pair<SourcePtr, SourcePtr> UnderCommonNames(const SourcePtr& a, const SourcePtr& b,
                                                 const std::string& rules_path,
                                                 const Context& context);

// Returns those remedies of a failed translation that also help a comparison. A comparison filters
// only after it has translated, so that leaves the choice of a rule file.
std::vector<Remedy> RemediesForComparison(const Error& error);

}  // namespace shardkeep
