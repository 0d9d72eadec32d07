// How ranks share the writing of safetensors files whose tensors they hold in pieces.
//
// The files are divided into blocks, and each block is written whole by one rank. So no two hosts
// write into one page of a shared file system's cache, where one could undo the other's bytes, and
// shards of columns do not turn into a write for each row. A rank that holds much of a block writes
// it, and the other holders send it their parts, in rounds of bounded size.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "ckpt/model/source.h"
#include "convert/containers/safetensors/safetensors_writer.h"

namespace shardkeep {

inline constexpr int64_t kExportBlockBytes = kMiB;
// No rank sends or writes more than this in one round.
inline constexpr int64_t kExportRoundBytes = 32 * kMiB;

// The elements of one piece of a tensor that lie in one block.
struct BlockPart {
  size_t tensor = 0;
  int64_t tensor_offset = 0;  // Where the tensor starts in the file.
  Box piece;
  Range elements;  // In the row-major order of `piece`.
  int64_t size_bytes = 0;
  int holder = 0;
  int writer = 0;
};

struct FileBlock {
  size_t file = 0;
  Range bytes;
  std::vector<BlockPart> parts;  // They cover all of it but the file's header.
};

// What one rank does in one round. A sender and a writer list their common parts in one order.
struct BlockRound {
  bool has_transfers = false;  // This is the same on all ranks.
  std::vector<BlockPart> sends;
  std::vector<FileBlock> blocks;  // Over all rounds, these are in the order of the files.
};

// Returns the share of `rank`, in as many rounds as every other rank gets. The `file` of each of
// the source's places is the rank that holds it. Pure and deterministic.
std::vector<BlockRound> PlanBlocks(const Source& source, std::span<const SafetensorsPlan> files,
                                   int rank, int rank_count);

}  // namespace shardkeep
