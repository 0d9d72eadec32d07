// Carries out a plan of blocks.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "ckpt/context.h"
#include "convert/live/block_plan.h"

namespace shardkeep {

// How parts of blocks travel between ranks. One rank needs none of this.
struct BlockTransport {
  // Each has kExportRoundBytes. They are the transport's, since a transfer that has failed may
  // still be using them.
  MutableByteSpan outbox;
  MutableByteSpan inbox;
  // Collective. Both lists give a size for each rank, and the messages lie end to end in the order
  // of the ranks.
  std::function<void(const std::vector<int64_t>& sent, const std::vector<int64_t>& received)>
      all_to_all;
};

// Collective. Creates, writes and syncs `files` at `paths`, but not their directory, which rank 0
// has made. Throws Error (kIo) if a rank with blocks to write does not see that directory.
void WriteBlocks(const Source& source, std::span<const SafetensorsPlan> files,
                 std::span<const std::string> paths, std::span<const BlockRound> rounds,
                 const BlockTransport& transport, const Context& context);

}  // namespace shardkeep
