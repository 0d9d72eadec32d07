#include "ckpt/stream/cast_reader.h"

#include <algorithm>
#include <vector>

#include "ckpt/base/progress.h"
#include "ckpt/memory/cast.h"
#include "ckpt/memory/run_map.h"
#include "ckpt/stream/tile_batches.h"

namespace shardkeep {

bool CastInto(DType from_dtype, const std::byte* from, DType to_dtype, const Piece& to) {
  const RunMap map(to_dtype, to.box.shape, RowMajorStrides(to.box.shape), to.strides);
  auto* target = static_cast<std::byte*>(to.data);
  const int64_t count = ElementCount(to.box.shape);
  if (map.is_contiguous()) return CastElements(from_dtype, from, to_dtype, target, count);
  bool overflowed = false;
  constexpr int64_t kStep = 32 * kKiB;
  std::vector<std::byte> step(ByteCount(to_dtype, std::min(count, kStep)));
  for (int64_t begin = 0; begin < count; begin += kStep) {
    const int64_t end = std::min(count, begin + kStep);
    overflowed |= CastElements(from_dtype, from + ByteCount(from_dtype, begin), to_dtype,
                               step.data(), end - begin);
    const Range positions{ByteCount(to_dtype, begin), ByteCount(to_dtype, end)};
    map.Copy(positions, step.data(), target + map.ToOffset(positions.begin));
  }
  return overflowed;
}

void ReadCasting(const Source& source, std::span<const TensorRead> reads,
                 std::span<const DType> dtypes, const ReadOptions& options, BufferPool& buffers,
                 const std::function<void(size_t read)>& on_overflow) {
  std::vector<TileJob> jobs;
  int64_t total_bytes = 0;
  for (const auto& [tensor, piece] : reads) {
    const DType stored = source.tensors()[tensor].dtype;
    jobs.push_back({piece.box, stored, BitsPerElement(stored)});
    total_bytes += ByteCount(stored, ElementCount(piece.box.shape));
  }
  ProgressMeter meter(options.progress, total_bytes);
  const auto stored_bytes = [&](const Tile& tile) {
    return ByteCount(jobs[tile.job].dtype, ElementCount(tile.box.shape));
  };
  const auto is_cast = [&](const Tile& tile) { return jobs[tile.job].dtype != dtypes[tile.job]; };

  const auto read_tiles = [&](std::span<const Tile> tiles) {
    int64_t bytes = 0;
    for (const Tile& tile : tiles) bytes += stored_bytes(tile);
    const BufferPool::Lease staging = buffers.Take(bytes);

    std::vector<Piece> targets;
    std::vector<TensorRead> staged;
    std::byte* next = staging.data();
    for (const Tile& tile : tiles) {
      const auto& [tensor, piece] = reads[tile.job];
      targets.push_back(SubPiece(piece, dtypes[tile.job], tile.box));
      staged.push_back({tensor, is_cast(tile) ? DensePiece(tile.box, next) : targets.back()});
      next += stored_bytes(tile);
    }
    source.Read(staged, {.buffer_bytes = options.buffer_bytes,
                         .bypass_cache = options.bypass_cache,
                         .is_spot_check = options.is_spot_check});
    for (size_t i = 0; i < tiles.size(); ++i) {
      const size_t read = tiles[i].job;
      const auto* from = static_cast<const std::byte*>(staged[i].piece.data);
      if (is_cast(tiles[i]) && CastInto(jobs[read].dtype, from, dtypes[read], targets[i])) {
        on_overflow(read);
      }
    }
    meter.Add(bytes);
  };
  // A batch is four buffers of stored bytes, so that it yields a buffer's worth of results even
  // from F64, and its pieces still share their reads.
  ForEachTileBatch(jobs, 4 * options.buffer_bytes, options.threads, read_tiles);
}

}  // namespace shardkeep
