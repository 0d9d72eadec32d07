#include "ckpt/sharing/tile_reader.h"

#include <map>
#include <utility>

#include "ckpt/base/parallel.h"
#include "ckpt/model/tiling.h"

namespace shardkeep {
namespace {

// Returns ranges of `tiles`, each of which is read in one call so that small tiles share their I/O.
// A range stays within one file, so that the threads wait for different files together.
std::vector<std::span<const SharedTile>> BatchesOf(std::span<const SharedTile> tiles,
                                                   const Source& source) {
  // A parcel takes about this much memory beside its data while it is being read.
  constexpr int64_t kParcelOverhead = 512;
  std::vector<std::span<const SharedTile>> batches;
  int64_t used = 0;
  for (const SharedTile& tile : tiles) {
    int64_t bytes = 0;
    for (const uint32_t share : tile.shares) {
      const Box part = Intersect(tile.pattern[share].box, tile.box).value();
      bytes += kParcelOverhead +
               ByteCount(source.tensors()[tile.tensor].dtype, ElementCount(part.shape));
    }
    if (batches.empty() || batches.back()[0].file != tile.file || used + bytes > kSharedTileBytes) {
      batches.emplace_back(&tile, 0);
      used = 0;
    }
    batches.back() = {batches.back().data(), batches.back().size() + 1};
    used += bytes;
  }
  return batches;
}

// Makes packets for `parcels`, and adds the reads that fill them to `reads`.
void Pack(std::span<const Parcel> parcels, uint32_t audience, const Source& source,
          BufferPool& pool, std::vector<Packet>& packets, std::vector<TensorRead>& reads) {
  const auto dtype_of = [&](const Parcel& parcel) { return source.tensors()[parcel.tensor].dtype; };
  while (!parcels.empty()) {
    size_t count = 0;
    int64_t size_bytes = 0;
    for (; count < parcels.size(); ++count) {
      const int64_t more = PackedBytes(parcels[count], dtype_of(parcels[count]));
      if (count > 0 && size_bytes + more > kPacketBytes) break;
      size_bytes += more;
    }
    std::byte* next = packets.emplace_back(audience, size_bytes, pool).bytes().data();
    for (const Parcel& parcel : parcels.first(count)) {
      std::byte* const data = WriteParcelHeader(parcel, dtype_of(parcel), next);
      reads.push_back({parcel.tensor, DensePiece(parcel.box, data)});
      next += PackedBytes(parcel, dtype_of(parcel));
    }
    parcels = parcels.subspan(count);
  }
}

}  // namespace

TileReader::TileReader(const Source& source, std::span<const SharedTile> tiles, Shortcut shortcut,
                       int threads, BufferPool& pool)
    : source_(source),
      tiles_(tiles),
      shortcut_(std::move(shortcut)),
      pool_(pool),
      thread_([this, threads] { ReadAll(threads); }) {}

TileReader::~TileReader() {
  {
    const std::lock_guard lock(mutex_);
    is_abandoned_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

std::vector<Packet> TileReader::Next() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return is_done_ || !ready_.empty(); });
  if (failure_) std::rethrow_exception(failure_);
  if (ready_.empty()) return {};
  std::vector<Packet> packets = std::move(ready_.front());
  ready_.pop_front();
  changed_.notify_all();
  return packets;
}

void TileReader::ReadAll(int threads) {
  std::exception_ptr failure;
  try {
    const std::vector<std::span<const SharedTile>> batches = BatchesOf(tiles_, source_);
    ParallelFor(std::ssize(batches), threads, [&](int64_t i) {
      std::unique_lock lock(mutex_);
      if (is_abandoned_) return;
      lock.unlock();
      std::vector<Packet> packets = ReadBatch(batches[i]);
      if (packets.empty()) return;
      lock.lock();
      changed_.wait(lock, [&] { return is_abandoned_ || ready_.empty(); });
      ready_.push_back(std::move(packets));
      changed_.notify_all();
    });
  } catch (...) {
    failure = std::current_exception();
  }
  const std::lock_guard lock(mutex_);
  failure_ = failure;
  is_done_ = true;
  changed_.notify_all();
}

std::vector<Packet> TileReader::ReadBatch(std::span<const SharedTile> tiles) const {
  std::vector<TensorRead> reads;
  std::map<uint32_t, std::vector<Parcel>> by_audience;
  for (const SharedTile& tile : tiles) {
    for (const uint32_t number : tile.shares) {
      const Share& share = tile.pattern[number];
      const Parcel whole{tile.tensor, number, Intersect(share.box, tile.box).value()};
      if (shortcut_(whole, share.audience, reads)) continue;
      const Tiling parts(whole.box, source_.tensors()[tile.tensor].dtype, kMiB);
      for (int64_t i = 0; i < parts.size(); ++i)
        by_audience[share.audience].push_back({tile.tensor, number, parts[i]});
    }
  }
  std::vector<Packet> packets;
  for (const auto& [audience, parcels] : by_audience)
    Pack(parcels, audience, source_, pool_, packets, reads);
  // A buffer that holds a whole tile lets one request fetch it.
  source_.Read(reads, {.buffer_bytes = kSharedTileBytes});
  for (Packet& packet : packets) packet.Seal();
  return packets;
}

}  // namespace shardkeep
