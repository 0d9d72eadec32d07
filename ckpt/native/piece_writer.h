#pragma once

#include <span>

#include "ckpt/base/progress.h"
#include "ckpt/device/snapshot.h"
#include "ckpt/native/shard_writer.h"

namespace shardkeep {

// Gives the writer all its pieces. Each thread fills one segment of the file at a time, and writes
// it. What is in device memory passes through two pinned segments for each thread.
void WritePieces(ShardWriter& writer, std::span<const TypedPiece> pieces, int threads,
                 ProgressMeter& meter);

}  // namespace shardkeep
