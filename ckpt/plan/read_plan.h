// Turns wanted boxes into a few large reads in ascending order. Nothing here does I/O.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "ckpt/memory/run_map.h"
#include "ckpt/model/extent.h"
#include "ckpt/model/tensor.h"

namespace shardkeep {

// A copy, from a file to memory, of the elements that one stored piece and one wanted piece have in
// common.
struct Transfer {
  size_t file = 0;
  const Extent* extent = nullptr;
  std::string_view name;  // The name of the tensor or object, for error messages.
  int64_t from = 0;       // The offset of the first byte in the file.
  std::byte* to = nullptr;
  RunMap map;
};

// Returns the transfer from the box `stored` into `wanted`. The two boxes must intersect. `extent`
// holds `stored` in row-major order. The result borrows `extent` and the tensor's name.
Transfer MakeTransfer(const TensorInfo& tensor, const Piece& wanted, const Box& stored, size_t file,
                      const Extent& extent);

// Returns a transfer of plain bytes into `wanted`, from `offset` in `extent`.
Transfer MakeTransfer(std::string_view name, int64_t offset, MutableByteSpan wanted, size_t file,
                      const Extent& extent);

// The positions of a transfer that fall in one window.
struct TransferPart {
  const Transfer* transfer = nullptr;
  Range positions;
};

// All that is wanted from a stretch of one extent.
struct ReadWindow {
  Range bytes;  // The range of the file, in whole blocks.
  std::vector<TransferPart> parts;

  const Transfer& any() const { return *parts.front().transfer; }
};

// One thread's work at a time: windows of one file, ascending and close together.
using ReadTask = std::vector<ReadWindow>;

// Groups `transfers` into tasks, in the order of the files. Each task lies within `task_bytes` of
// one file. `task_bytes` must be a multiple of kMaxBlockBytes.
std::vector<ReadTask> PlanReads(std::span<const Transfer> transfers, int64_t task_bytes);

// Returns the whole blocks of `window` that hold wanted bytes, as ascending, disjoint ranges of the
// file. They are computed only when needed, because a narrow cut of a large tensor has millions.
std::vector<Range> NeededRanges(const ReadWindow& window);

}  // namespace shardkeep
