#include "ckpt/native/shard_scan.h"

#include <algorithm>

#include "ckpt/base/fail.h"
#include "ckpt/digest/digest_term.h"
#include "ckpt/io/file_util.h"

namespace shardkeep {
namespace {

// Returns the piece that starts at `first_element`, if there is one and `file` holds it.
std::optional<Box> PieceAt(const TensorInfo& tensor, const Runs& owners, int64_t first_element,
                           int64_t file) {
  if (tensor.alias_of || first_element < 0 || first_element >= ElementCount(tensor.shape)) {
    return std::nullopt;
  }
  const Box point = FlatRangeBoxes(WholeBox(tensor.shape), {first_element, first_element + 1})[0];
  std::optional<Box> found;
  tensor.cut->ForEachPiece(point, [&](int64_t cell, const Box& piece) {
    if (piece.offset == point.offset && owners[cell] == file) found = piece;
  });
  return found;
}

}  // namespace

ShardScan::ShardScan(const NativeSource& source, size_t file)
    : source_(source),
      file_(file),
      index_(source.ReadIndex(file, true)),
      index_offset_(TailRange(source.manifest().shards[file]).begin) {
  for (const size_t i : index_.FileOrder()) items_.push_back(Match(index_.entries[i]));
}

ShardScan::Item ShardScan::Match(const IndexEntry& entry) const {
  const Manifest& manifest = source_.manifest();
  const auto& [kind, item, first_element] = entry.key;
  if (kind == PieceKey::kTensor && item < source_.tensors().size()) {
    const TensorInfo& tensor = source_.tensors()[item];
    const auto box = PieceAt(tensor, *manifest.catalog.owners[item], first_element, index_.file);
    if (box && ByteCount(tensor.dtype, ElementCount(box->shape)) == entry.extent.size_bytes) {
      return {&entry, box};
    }
  } else if (kind == PieceKey::kObject && item < manifest.objects.size() && first_element == 0 &&
             manifest.objects[item].file == index_.file &&
             manifest.objects[item].size_bytes == entry.extent.size_bytes) {
    return {&entry, std::nullopt};
  }
  Fail(ErrorKind::kCorrupt, "{}: the index lists a piece at byte {} that the manifest does not.",
       source_.Shard(file_)->path(), entry.extent.offset);
}

uint64_t ShardScan::expected_skeleton_remainder() const {
  return index_.skeleton_crc ^ CrcFromRemainder(0, index_offset_);
}

int64_t ShardScan::payload_bytes() const {
  int64_t bytes = 0;
  for (const IndexEntry& entry : index_.entries) bytes += entry.extent.size_bytes;
  return bytes;
}

std::vector<ShardScan::Item>::const_iterator ShardScan::FirstEndingAfter(int64_t offset) const {
  return std::ranges::partition_point(
      items_, [&](const Item& item) { return item.entry->extent.range().end <= offset; });
}

int64_t ShardScan::BlockStart(int64_t offset) const {
  const auto item = FirstEndingAfter(offset);
  if (item == items_.end() || item->entry->extent.offset > offset) {
    return std::min(offset, index_offset_);
  }
  return item->entry->extent.WholeBlocks({offset, offset + 1}).begin;
}

void ShardScan::ScanItem(const Item& item, Range bytes, const std::byte* data,
                         Findings& findings) const {
  const auto& [key, extent] = *item.entry;
  DigestTerm term =
      item.box ? DigestTerm(source_.tensors()[key.item], *item.box) : DigestTerm(extent.size_bytes);
  for (int64_t at = bytes.begin; at < bytes.end; at += extent.block_bytes) {
    const ByteSpan block(data + (at - bytes.begin), std::min(extent.block_bytes, bytes.end - at));
    const uint64_t remainder = CrcRemainder(block);
    const int64_t position = at - extent.offset;
    if (CrcFromRemainder(remainder, std::ssize(block)) !=
        extent.block_crcs[position / extent.block_bytes]) {
      findings.bad_blocks.push_back({key, {at, at + std::ssize(block)}});
    }
    term.Add(position, block, remainder);
  }
  findings.terms.emplace_back(key, term.value());
}

ShardScan::Findings ShardScan::Scan(Range stretch, std::byte* buffer) const {
  const Range bytes{BlockStart(stretch.begin), BlockStart(stretch.end)};
  Findings findings;
  if (bytes.empty()) return findings;
  const std::byte* data = ReadDirectRange(*source_.Shard(file_), bytes, buffer);

  RemainderSum skeleton;
  auto item = FirstEndingAfter(bytes.begin);
  for (int64_t at = bytes.begin; at < bytes.end;) {
    const Range next = item == items_.end() ? Range{bytes.end, bytes.end}
                                            : Intersect(bytes, item->entry->extent.range());
    const int64_t gap_end = std::min(next.begin, bytes.end);
    skeleton.Add(CrcRemainder(ByteSpan(data + (at - bytes.begin), gap_end - at)), gap_end);
    if (next.empty()) break;
    ScanItem(*item++, next, data + (next.begin - bytes.begin), findings);
    at = next.end;
  }
  findings.skeleton_remainder = skeleton.Total(index_offset_);
  return findings;
}

}  // namespace shardkeep
