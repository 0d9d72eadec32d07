// Verifies a checkpoint in another tool's format.
#pragma once

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "ckpt/verify.h"

namespace shardkeep {

// Does the work of Verify for a source that is not native. Damage that stops the verification is
// thrown, and not returned in the report. All ranks must call this together.
VerifyReport VerifyForeign(const Source& source, const Context& context,
                           const VerifyOptions& options);

}  // namespace shardkeep
