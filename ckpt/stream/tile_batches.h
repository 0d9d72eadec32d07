// Divides boxes into batches of work for several threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

#include "ckpt/model/box.h"
#include "ckpt/model/dtype.h"

namespace shardkeep {

struct TileJob {
  Box box;
  DType dtype = DType::kU8;  // Each tile holds whole bytes of this dtype.
  int bits = 8;              // The bits of memory that each element takes.
};

struct Tile {
  size_t job = 0;
  Box box;
};

// The order in which the consumer of some jobs can take their elements.
enum class StreamOrder : uint8_t {
  kAny,
  kWithinEach,  // The jobs may take turns, but the elements of each must ascend.
  kAsGiven,     // One job must follow the other, roughly.
};

// Goes through the jobs in order, in batches of about `batch_bytes`: a tile of a large box, or many
// small boxes. Calls `work` for each batch, on several threads.
void ForEachTileBatch(std::span<const TileJob> jobs, int64_t batch_bytes, int threads,
                      const std::function<void(std::span<const Tile>)>& work);

}  // namespace shardkeep
