// Verifies every byte of a native checkpoint.
#pragma once

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "ckpt/native/native_source.h"
#include "ckpt/verify.h"

namespace shardkeep {

// Does the work of Verify for a native checkpoint. All ranks must call this together. Each checks
// an equal share of the bytes, and all get the whole report.
VerifyReport VerifyNative(const NativeSource& source, const Context& context,
                          const VerifyOptions& options);

}  // namespace shardkeep
