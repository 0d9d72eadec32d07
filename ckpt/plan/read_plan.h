// Turns wanted boxes into few, large, ascending reads. Pure: no I/O.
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

// The copy of what one stored piece and one wanted piece have in common.
struct Transfer {
  size_t file = 0;
  const Extent* extent = nullptr;
  std::string_view name;  // Of the tensor or object, for errors.
  int64_t from = 0;       // The first byte, in the file.
  std::byte* to = nullptr;
  RunMap map;
};

// The two boxes must intersect. `extent` holds `stored` row-major. It and the name are borrowed.
Transfer MakeTransfer(const TensorInfo& tensor, const Piece& wanted, const Box& stored, size_t file,
                      const Extent& extent);

// The same for plain bytes, from `offset` in the extent.
Transfer MakeTransfer(std::string_view name, int64_t offset, MutableByteSpan wanted, size_t file,
                      const Extent& extent);

// The positions of a transfer that fall in one window.
struct TransferPart {
  const Transfer* transfer = nullptr;
  Range positions;
};

// All that is wanted from a stretch of one extent.
struct ReadWindow {
  Range bytes;  // Of the file, in whole blocks.
  std::vector<TransferPart> parts;

  const Transfer& any() const { return *parts.front().transfer; }
};

// One thread's work at a time: windows of one file, ascending and close together.
using ReadTask = std::vector<ReadWindow>;

// Tasks in file order, each within `task_bytes` of a file, which is a multiple of kMaxBlockBytes.
std::vector<ReadTask> PlanReads(std::span<const Transfer> transfers, int64_t task_bytes);

// The whole blocks of `window` that hold wanted bytes: ascending, disjoint ranges of the file.
// Computed when needed, because a narrow cut of a large tensor has millions.
std::vector<Range> NeededRanges(const ReadWindow& window);

}  // namespace shardkeep
