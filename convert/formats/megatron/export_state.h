// Prepares the arguments and the other objects of a Source for an export to Megatron.
#pragma once

#include <optional>

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "convert/convert.h"

namespace shardkeep::megatron {

// Returns `source` as a Megatron job with `layout` needs it. The optimizer state is in a form that
// the job can load, the arguments describe what is stored, and every object that a loader asks for
// is there. Throws Error (kInvalidArgument) if there are no arguments, or if `layout` does not fit
// the model.
SourcePtr StateForExport(SourcePtr source, const std::optional<Layout>& layout,
                         const Context& context);

}  // namespace shardkeep::megatron
