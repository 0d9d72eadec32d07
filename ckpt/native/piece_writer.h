// Writes the pieces of a state from memory into a shard.
#pragma once

#include <span>

#include "ckpt/base/progress.h"
#include "ckpt/device/snapshot.h"
#include "ckpt/native/shard_writer.h"

namespace shardkeep {

// Gives `writer` all its `pieces`. Each thread fills one segment of the file at a time, and writes
// it. Bytes in device memory pass through two pinned segments for each thread, which limits
// the number of threads.
void WritePieces(ShardWriter& writer, std::span<const TypedPiece> pieces, int threads,
                 ProgressMeter& meter);

}  // namespace shardkeep
