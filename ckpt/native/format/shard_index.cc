#include "ckpt/native/format/shard_index.h"

#include <algorithm>
#include <numeric>

#include "ckpt/base/archive.h"
#include "ckpt/base/fail.h"
#include "ckpt/digest/crc64.h"

namespace shardkeep {

template <typename Archive>
void serialize(Archive& archive, IndexEntry& entry) {
  archive(entry.key.kind, entry.key.item, entry.key.first_element, entry.extent.offset,
          entry.extent.size_bytes, entry.extent.block_bytes, entry.extent.block_crcs);
}

template <typename Archive>
void serialize(Archive& archive, ShardIndex& index) {
  archive(index.save_id, index.file, index.skeleton_crc, index.entries);
}

namespace {

constexpr std::string_view kFooterMagic = "SHKINDEX";
constexpr size_t kFooterCrcAt = 8;

std::string FooterFor(std::string_view index) {
  std::string footer;
  AppendScalar(footer, uint64_t{index.size()});
  AppendScalar(footer, Crc64(AsBytes(index)));
  return footer += kFooterMagic;
}

bool IsSound(const Extent& extent, int64_t limit) {
  return extent.offset >= 0 && extent.size_bytes > 0 &&
         extent.size_bytes <= limit - extent.offset && extent.block_bytes >= kMinBlockBytes &&
         extent.block_bytes <= kMaxBlockBytes &&
         FloorPowerOfTwo(extent.block_bytes) == extent.block_bytes &&
         std::ssize(extent.block_crcs) == CeilDiv(extent.size_bytes, extent.block_bytes);
}

void CheckEntries(const ShardIndex& index, int64_t limit) {
  for (size_t i = 0; i < index.entries.size(); ++i) {
    const IndexEntry& entry = index.entries[i];
    if (!IsSound(entry.extent, limit) || (i > 0 && index.entries[i - 1].key >= entry.key)) {
      Fail(ErrorKind::kCorrupt, "entry {} is out of range or out of order", i);
    }
  }
  int64_t reached = 0;
  for (const size_t i : index.FileOrder()) {
    const Range range = index.entries[i].extent.range();
    if (range.begin < reached) Fail(ErrorKind::kCorrupt, "entry {} overlaps another", i);
    reached = range.end;
  }
}

}  // namespace

PieceKey KeyOf(size_t tensor_number, const TensorInfo& tensor, const Box& piece) {
  int64_t first_element = 0;
  for (size_t d = 0; d < piece.offset.size(); ++d) {
    first_element = first_element * tensor.shape[d] + piece.offset[d];
  }
  return {PieceKey::kTensor, tensor_number, first_element};
}

const IndexEntry* ShardIndex::Find(const PieceKey& key) const {
  const auto found = std::ranges::lower_bound(entries, key, {}, &IndexEntry::key);
  return found != entries.end() && found->key == key ? &*found : nullptr;
}

std::vector<size_t> ShardIndex::FileOrder() const {
  std::vector<size_t> order(entries.size());
  std::iota(order.begin(), order.end(), 0);
  const auto offset_of = [&](size_t i) { return entries[i].extent.offset; };
  if (!std::ranges::is_sorted(order, {}, offset_of)) std::ranges::sort(order, {}, offset_of);
  return order;
}

std::string EncodeShardTail(const ShardIndex& index) {
  std::string tail = EncodeWithRoom(ShardTailBytes(index), index);
  return tail += FooterFor(tail);
}

int64_t ShardTailBytes(const ShardIndex& index) {
  const int64_t head_bytes = std::ssize(Encode(ShardIndex()));
  const int64_t entry_bytes =
      std::ssize(Encode(ShardIndex{.entries = {IndexEntry()}})) - head_bytes;
  int64_t bytes = head_bytes + kShardFooterBytes;
  for (const IndexEntry& entry : index.entries) {
    bytes += entry_bytes + std::ssize(entry.extent.block_crcs) * int64_t{sizeof(uint64_t)};
  }
  return bytes;
}

ShardRecord RecordOf(std::string_view tail, int64_t offset) {
  const int64_t index_bytes = std::ssize(tail) - kShardFooterBytes;
  return {offset + std::ssize(tail), index_bytes, Crc64(AsBytes(tail.substr(0, index_bytes)))};
}

Range TailRange(const ShardRecord& record) {
  return {record.size_bytes - kShardFooterBytes - record.index_bytes, record.size_bytes};
}

ShardIndex DecodeShardTail(std::string_view tail, const Manifest& manifest, int64_t file,
                           const std::string& path) {
  const ShardRecord& record = manifest.shards[file];
  const std::string_view body = tail.substr(0, record.index_bytes);
  ShardIndex index;
  try {
    if (tail.substr(body.size()) != FooterFor(body)) {
      Fail(ErrorKind::kCorrupt, "it does not match its checksum");
    }
    if (LoadScalar<uint64_t>(&tail[body.size() + kFooterCrcAt]) == record.index_crc) {
      Decode(body, index);
      CheckEntries(index, TailRange(record).begin);
      if (index.save_id == manifest.save_id && index.file == file) return index;
    }
  } catch (const Error& error) {
    Fail(ErrorKind::kCorrupt,
         "{}: the index at the end of the file is damaged: {}. Copy the file again, or use an "
         "earlier checkpoint.",
         path, error.message());
  }
  Fail(ErrorKind::kCorrupt,
       "{}: this is not the file that the manifest names, but another shard under its name. Copy "
       "the checkpoint again.",
       path);
}

}  // namespace shardkeep
