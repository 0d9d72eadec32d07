// Writes safetensors files from the memory of several ranks, by the plan of block_plan.h.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "ckpt/context.h"
#include "convert/live/block_plan.h"

namespace shardkeep {

// The means by which parts of blocks travel between ranks. A job of one rank may leave it empty.
struct BlockTransport {
  // The buffers for sending and receiving, of kExportRoundBytes each. The transport owns them,
  // since a transfer that has failed may still be using them.
  MutableByteSpan outbox;
  MutableByteSpan inbox;
  // Sends the messages in `outbox`, and receives the other ranks' into `inbox`. `sent` and
  // `received` give a size in bytes for each rank, and the messages lie end to end in the order of
  // the ranks. All ranks call it together.
  std::function<void(const std::vector<int64_t>& sent, const std::vector<int64_t>& received)>
      all_to_all;
};

// Creates, writes and syncs `files` at `paths`, with this rank doing its `rounds`. Rank 0 must have
// made the directory, which is not synced here. Throws Error (kIo) if a rank does not see a file
// that it has to write to. All ranks must call this together.
void WriteBlocks(const Source& source, std::span<const SafetensorsPlan> files,
                 std::span<const std::string> paths, std::span<const BlockRound> rounds,
                 const BlockTransport& transport, const Context& context);

}  // namespace shardkeep
