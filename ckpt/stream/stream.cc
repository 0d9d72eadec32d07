#include "ckpt/stream/stream.h"

#include <algorithm>

#include "ckpt/memory/buffer_pool.h"
#include "ckpt/stream/shared_reads.h"
#include "ckpt/stream/tile_batches.h"

namespace shardkeep {
namespace {

TileJob JobFor(const TensorInfo& tensor, const std::vector<Box>& boxes) {
  TileJob job{WholeBox(tensor.shape), tensor.dtype, BitsPerElement(tensor.dtype)};
  // The hull of packed boxes need not lie on byte boundaries; the whole tensor does.
  if (boxes.empty() || ElementsPerPack(tensor.dtype) > 1) return job;
  job.box = boxes.front();
  for (const Box& box : boxes) job.box = Hull(job.box, box);
  return job;
}

// What one read of a source fills, and where that goes.
struct Batch {
  void Add(const Source& source, size_t number, const StreamRequest& request, const Box& tile) {
    const DType dtype = source.tensors()[request.tensor].dtype;
    for (size_t i = 0; i < request.boxes.size(); ++i) {
      // A tile is contiguous in the hull, so its share of a box is contiguous in that box.
      const std::optional<Box> share = Intersect(tile, request.boxes[i]);
      if (!share) continue;
      const int64_t size = ByteCount(dtype, ElementCount(share->shape));
      reads.push_back({request.tensor, DensePiece(*share, next)});
      chunks.push_back({number, i, ByteCount(dtype, FlatIndex(request.boxes[i], share->offset)),
                        ByteSpan(next, size)});
      next += size;
    }
  }

  std::byte* next;
  std::vector<TensorRead> reads;
  std::vector<StreamChunk> chunks;
};

}  // namespace

void Stream(const Source& source, std::span<const StreamRequest> requests,
            const StreamBudget& budget, const std::function<void(const StreamChunk&)>& sink,
            bool bypass_cache) {
  const std::vector<std::vector<size_t>> groups = GroupSharedReads(source, requests, budget);
  std::vector<TileJob> jobs;
  jobs.reserve(groups.size());
  for (const std::vector<size_t>& group : groups) {
    TileJob& job = jobs.emplace_back(
        JobFor(source.tensors()[requests[group[0]].tensor], requests[group[0]].boxes));
    for (const size_t other : std::span(group).subspan(1))
      job.bits += BitsPerElement(source.tensors()[requests[other].tensor].dtype);
  }
  BufferPool buffers;
  ForEachTileBatch(jobs, budget.tile_bytes, budget.threads, [&](std::span<const Tile> tiles) {
    int64_t tile_bytes = 0;
    for (const Tile& tile : tiles)
      tile_bytes += ElementCount(tile.box.shape) * jobs[tile.job].bits / 8;
    const BufferPool::Lease buffer = buffers.Take(tile_bytes);
    Batch batch{buffer.data()};
    for (const Tile& tile : tiles) {
      for (const size_t request : groups[tile.job])
        batch.Add(source, request, requests[request], tile.box);
    }
    source.Read(batch.reads, {.buffer_bytes = budget.tile_bytes, .bypass_cache = bypass_cache});
    for (const StreamChunk& chunk : batch.chunks) sink(chunk);
  });
}

StreamRequest WholeTensor(const Source& source, size_t tensor) {
  return {tensor, {WholeBox(source.tensors()[tensor].shape)}};
}

std::string ReadFlat(const Source& source, size_t tensor, const Box& box, Range range,
                     const ReadOptions& options) {
  const DType dtype = source.tensors()[tensor].dtype;
  std::string bytes(ByteCount(dtype, range.size()), '\0');
  std::vector<TensorRead> reads;
  char* next = bytes.data();
  for (const Box& part : FlatRangeBoxes(box, range)) {
    reads.push_back({tensor, DensePiece(part, next)});
    next += ByteCount(dtype, ElementCount(part.shape));
  }
  source.Read(reads, options);
  return bytes;
}

std::string ReadBox(const Source& source, size_t tensor, const Box& box) {
  return ReadFlat(source, tensor, box, {0, ElementCount(box.shape)});
}

void StreamObject(const Source& source, size_t object,
                  const std::function<void(int64_t, ByteSpan)>& sink) {
  const int64_t size = source.objects()[object].size_bytes;
  std::vector<std::byte> buffer(std::min(size, kMiB));
  for (int64_t offset = 0; offset < size; offset += kMiB) {
    const MutableByteSpan part = std::span(buffer).first(std::min(kMiB, size - offset));
    source.ReadObjectBytes(object, offset, part);
    sink(offset, part);
  }
}

}  // namespace shardkeep
