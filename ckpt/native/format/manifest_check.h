// Checks that a decoded manifest is consistent.
#pragma once

#include "ckpt/native/format/manifest.h"

namespace shardkeep {

// Checks all that readers rely on: sorted names, cuts that cover their tensors exactly once, owners
// and aliases that exist. A checksum shows only that a manifest is as its writer left it. Throws an
// Error whose message is the cause.
void CheckManifest(const Manifest& manifest);

}  // namespace shardkeep
