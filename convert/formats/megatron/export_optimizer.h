// Prepares optimizer state for an export to Megatron.
#pragma once

#include "ckpt/context.h"
#include "convert/model/megatron/arguments.h"

namespace shardkeep::megatron {

// Returns `source` with its optimizer state in a form that current Megatron loads into a job with
// the parallel `sizes`. Throws Error (kInvalidArgument) if moments from another framework have no
// step count.
SourcePtr OptimizerForExport(SourcePtr source, const Parallelism& sizes, const Context& context);

}  // namespace shardkeep::megatron
