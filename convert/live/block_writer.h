// Writes safetensors files from the memory of several ranks, by the plan of block_plan.h.
#pragma once

#include <span>
#include <string>

#include "ckpt/context.h"
#include "convert/live/block_plan.h"

namespace shardkeep {

// Creates, writes and syncs `files` at `paths`, with this rank doing its `rounds`. Rank 0 must have
// made the directory, which is not synced here. Throws Error (kIo) if a rank does not see a file
// that it has to write to. Parts of blocks travel over a PeerChannel. All ranks must call this
// together.
void WriteBlocks(const Source& source, std::span<const SafetensorsPlan> files,
                 std::span<const std::string> paths, std::span<const BlockRound> rounds,
                 const Context& context);

}  // namespace shardkeep
