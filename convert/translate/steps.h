// When a conversion or a comparison translates, and what it needs for that.
#pragma once

#include <utility>

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "convert/convert.h"

namespace shardkeep {

// Whether a "model." before the names may be a training state's key.
bool HasTrainingWrapper(const Source& original, const ConvertOptions& options);

// Before filtering: reads Megatron's settings and names the buckets of its optimizer if the
// conversion needs that, and takes the master weights if it asks for them.
SourcePtr WithStateNamed(SourcePtr source, Format format, const ConvertOptions& options,
                         const Context& context);

// After filtering: joins remainders to masters for a target that has those, and before a cast of
// the weights that they belong to. Notes that, and also if they are left out. Throws
// Error (kInvalidArgument) if they must be joined and their weights are not there.
SourcePtr WithRemaindersSettled(const Source& original, SourcePtr filtered, Format format,
                                const ConvertOptions& options, const Context& context);

// After filtering: puts back Megatron's arguments if the conversion needs them.
SourcePtr WithArgsOf(const Source& original, SourcePtr filtered, Format format,
                     const ConvertOptions& options);

// Under the names that the format or the options ask for.
SourcePtr Translated(const Source& original, SourcePtr source, Format format,
                     const ConvertOptions& options, const Context& context);

// If one has Megatron's names and the other a configuration and other names, their tensors under
// the latter's, with a note. Otherwise, and if there is no translation, both as they are.
std::pair<SourcePtr, SourcePtr> UnderCommonNames(const SourcePtr& a, const SourcePtr& b,
                                                 const std::string& rules_path,
                                                 const Context& context);

}  // namespace shardkeep
