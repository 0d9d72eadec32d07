#pragma once

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "ckpt/verify.h"

namespace shardkeep {

// Verify, for a source of another tool's format. Damage that stops it is thrown, not reported.
VerifyReport VerifyForeign(const Source& source, const Context& context,
                           const VerifyOptions& options);

}  // namespace shardkeep
