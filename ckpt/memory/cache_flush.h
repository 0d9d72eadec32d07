#pragma once

#include "ckpt/base/bytes.h"

namespace shardkeep {

// Readies a buffer that has been in use for a direct read, and changes no byte of it.
//
// A virtual disk is filled by a thread of the host. AMD's groups of cores share no cache, so that
// thread must take each line from this core's, which can halve the disk's speed. In such a machine,
// this gives the lines up beforehand. In others it does nothing.
void YieldCacheLines(MutableByteSpan buffer);

}  // namespace shardkeep
