// Speeds up direct reads in virtual machines on AMD processors.
#pragma once

#include "ckpt/base/bytes.h"

namespace shardkeep {

// Prepares a used `buffer` for a direct read, and changes none of its bytes.
//
// In a virtual machine, a thread of the host fills the buffer. AMD's groups of cores share no
// cache, so that thread must take each cache line from this core's cache, which can halve the
// disk's speed. On such a machine this function flushes the lines beforehand. On others it does
// nothing.
void YieldCacheLines(MutableByteSpan buffer);

}  // namespace shardkeep
