#include "ckpt/plan/read_plan.h"

#include <algorithm>
#include <tuple>

namespace shardkeep {
namespace {

Range BlocksOf(const TransferPart& part) {
  const Transfer& transfer = *part.transfer;
  return transfer.extent->WholeBlocks(
      {transfer.from + transfer.map.FromOffset(part.positions.begin),
       transfer.from + transfer.map.FromOffset(part.positions.end - 1) + 1});
}

struct PlacedPart {
  size_t file;
  int64_t window_begin;
  TransferPart part;
};

// Windows are counted from the start of their extent, so they hold whole blocks.
void SplitIntoWindows(const Transfer& transfer, int64_t window_bytes,
                      std::vector<PlacedPart>& out) {
  const int64_t base = transfer.extent->offset;
  for (int64_t position = 0; position < transfer.map.size_bytes();) {
    const int64_t at = transfer.from + transfer.map.FromOffset(position);
    const int64_t begin = base + RoundDown(at - base, window_bytes);
    const int64_t next = transfer.map.PositionAt(begin + window_bytes - transfer.from);
    out.push_back({transfer.file, begin, {&transfer, {position, next}}});
    position = next;
  }
}

std::vector<ReadWindow> WindowsOf(std::span<const Transfer> transfers, int64_t window_bytes) {
  std::vector<PlacedPart> parts;
  parts.reserve(transfers.size());
  for (const Transfer& transfer : transfers) SplitIntoWindows(transfer, window_bytes, parts);
  const auto place = [](const PlacedPart& p) {
    return std::tuple(p.file, p.window_begin, reinterpret_cast<uintptr_t>(p.part.transfer->extent));
  };
  if (!std::ranges::is_sorted(parts, {}, place)) std::ranges::sort(parts, {}, place);

  std::vector<ReadWindow> windows;
  windows.reserve(parts.size());
  for (size_t i = 0; i < parts.size(); ++i) {
    const Range bytes = BlocksOf(parts[i].part);
    if (i == 0 || place(parts[i]) != place(parts[i - 1])) windows.push_back({bytes, {}});
    ReadWindow& window = windows.back();
    window.bytes = {std::min(window.bytes.begin, bytes.begin),
                    std::max(window.bytes.end, bytes.end)};
    window.parts.push_back(parts[i].part);
  }
  return windows;
}

}  // namespace

Transfer MakeTransfer(const TensorInfo& tensor, const Piece& wanted, const Box& stored, size_t file,
                      const Extent& extent) {
  // A load in the layout of the save has only such transfers, and they need no allocation.
  if (wanted.box == stored && IsDense(wanted)) {
    return {file,
            &extent,
            tensor.name,
            extent.offset,
            static_cast<std::byte*>(wanted.data),
            RunMap(tensor.dtype, stored.shape, wanted.strides, wanted.strides)};
  }
  const Box common = Intersect(wanted.box, stored).value();
  return {file,
          &extent,
          tensor.name,
          extent.offset + ByteCount(tensor.dtype, FlatIndex(stored, common.offset)),
          static_cast<std::byte*>(SubPiece(wanted, tensor.dtype, common).data),
          RunMap(tensor.dtype, common.shape, RowMajorStrides(stored.shape), wanted.strides)};
}

Transfer MakeTransfer(std::string_view name, int64_t offset, MutableByteSpan wanted, size_t file,
                      const Extent& extent) {
  return {file,          &extent,
          name,          extent.offset + offset,
          wanted.data(), RunMap(DType::kU8, {std::ssize(wanted)}, {1}, {1})};
}

std::vector<ReadTask> PlanReads(std::span<const Transfer> transfers, int64_t task_bytes) {
  std::vector<ReadTask> tasks;
  for (ReadWindow& window : WindowsOf(transfers, task_bytes)) {
    const bool fits = !tasks.empty() && tasks.back().front().any().file == window.any().file &&
                      window.bytes.begin >= tasks.back().back().bytes.end &&
                      window.bytes.end - tasks.back().front().bytes.begin <= task_bytes;
    if (!fits) tasks.emplace_back();
    tasks.back().push_back(std::move(window));
  }
  return tasks;
}

std::vector<Range> NeededRanges(const ReadWindow& window) {
  std::vector<Range> ranges;
  for (const TransferPart& part : window.parts) {
    const Transfer& transfer = *part.transfer;
    // A gap under a block or a page saves nothing by being skipped.
    if (transfer.map.LargestGap() < std::max(transfer.extent->block_bytes, kMinBlockBytes)) {
      ranges.push_back(BlocksOf(part));
      continue;
    }
    transfer.map.ForEachRun(part.positions, [&](int64_t from, int64_t, int64_t size) {
      const int64_t begin = transfer.from + from;
      const Range blocks = transfer.extent->WholeBlocks({begin, begin + size});
      if (ranges.empty() || ranges.back() != blocks) ranges.push_back(blocks);
    });
  }
  if (ranges.size() == 1) return ranges;
  std::ranges::sort(ranges);
  std::vector<Range> merged;
  for (const Range& range : ranges) {
    if (merged.empty() || range.begin > merged.back().end) merged.push_back(range);
    merged.back().end = std::max(merged.back().end, range.end);
  }
  return merged;
}

}  // namespace shardkeep
