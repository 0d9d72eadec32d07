#include "ckpt/io/delivery.h"

#include <algorithm>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/digest/crc64.h"

namespace shardkeep {
namespace {

// Contiguous runs shorter than this fill too few whole cache lines to gain from non-temporal
// stores.
constexpr int64_t kLongRunBytes = 256;

Range PositionsIn(const TransferPart& part, Range bytes) {
  const Transfer& transfer = *part.transfer;
  return Intersect(part.positions, {transfer.map.PositionAt(bytes.begin - transfer.from),
                                    transfer.map.PositionAt(bytes.end - transfer.from)});
}

bool HasLongRuns(const TransferPart& part) {
  return part.transfer->map.run_bytes() >= kLongRunBytes;
}

void Scatter(const TransferPart& part, Range bytes, const std::byte* data) {
  const Range positions = PositionsIn(part, bytes);
  if (positions.empty()) return;
  const Transfer& transfer = *part.transfer;
  const std::byte* from =
      data + (transfer.from + transfer.map.FromOffset(positions.begin) - bytes.begin);
  std::byte* to = transfer.to + transfer.map.ToOffset(positions.begin);
  if (from != to) transfer.map.Copy(positions, from, to);
}

}  // namespace

std::byte* FinalPlaceOf(const ReadWindow& window, Range bytes) {
  for (const TransferPart& part : window.parts) {
    const RunMap& map = part.transfer->map;
    const Range positions = PositionsIn(part, bytes);
    if (positions.size() == bytes.size() &&
        positions.begin % map.run_bytes() + positions.size() <= map.run_bytes()) {
      return part.transfer->to + map.ToOffset(positions.begin);
    }
  }
  return nullptr;
}

uint64_t Delivery::CheckWhileCopying(const ReadWindow& window, Range block, const std::byte* data) {
  copies_.clear();
  for (const TransferPart& part : window.parts) {
    if (!HasLongRuns(part)) continue;
    const Transfer& transfer = *part.transfer;
    transfer.map.ForEachRun(PositionsIn(part, block), [&](int64_t from, int64_t to, int64_t size) {
      const ByteCopy copy{data + (transfer.from + from - block.begin), transfer.to + to, size};
      if (copy.from != copy.to) copies_.push_back(copy);
    });
  }
  return WideCrc64(ByteSpan(data, block.size()), 0, copies_);
}

void Delivery::Deliver(const ReadStep& step, const std::byte* data) {
  const ReadWindow& window = *step.window;
  const Extent& extent = *window.any().extent;
  const bool checked = !extent.block_crcs.empty();
  for (int64_t at = step.bytes.begin; checked && at < step.bytes.end; at += extent.block_bytes) {
    const Range block{at, std::min(step.bytes.end, at + extent.block_bytes)};
    const std::byte* block_data = data + (at - step.bytes.begin);
    const uint64_t crc = fused_ ? CheckWhileCopying(window, block, block_data)
                                : Crc64(ByteSpan(block_data, block.size()));
    if (crc != extent.block_crcs[(at - extent.offset) / extent.block_bytes]) {
      Fail(ErrorKind::kCorrupt, "{} Copy the file again, or use an earlier checkpoint.",
           DescribeBadBlock(path_, window.any().name, block));
    }
  }
  for (const TransferPart& part : window.parts) {
    if (!(checked && fused_ && HasLongRuns(part))) Scatter(part, step.bytes, data);
  }
}

std::string DescribeBadBlock(const std::string& path, std::string_view name, Range block) {
  return fmt::format("{}: {} is damaged: bytes {} to {} of the file do not match their checksum.",
                     path, Quoted(name), block.begin, block.end - 1);
}

}  // namespace shardkeep
