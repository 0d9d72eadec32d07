#include "ckpt/stream/stream.h"

#include <algorithm>

#include "ckpt/memory/buffer_pool.h"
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

}  // namespace

void Stream(const Source& source, std::span<const StreamRequest> requests,
            const StreamBudget& budget, const std::function<void(const StreamChunk&)>& sink,
            bool bypass_cache) {
  std::vector<TileJob> jobs;
  jobs.reserve(requests.size());
  for (const StreamRequest& request : requests) {
    jobs.push_back(JobFor(source.tensors()[request.tensor], request.boxes));
  }
  BufferPool buffers;
  ForEachTileBatch(jobs, budget.tile_bytes, budget.threads, [&](std::span<const Tile> tiles) {
    int64_t tile_bytes = 0;
    for (const Tile& tile : tiles) {
      tile_bytes += ByteCount(jobs[tile.job].dtype, ElementCount(tile.box.shape));
    }
    const BufferPool::Lease buffer = buffers.Take(tile_bytes);
    std::byte* next = buffer.data();
    std::vector<TensorRead> reads;
    std::vector<StreamChunk> chunks;
    for (const Tile& tile : tiles) {
      const auto& [tensor, boxes] = requests[tile.job];
      const DType dtype = jobs[tile.job].dtype;
      for (size_t i = 0; i < boxes.size(); ++i) {
        // A tile is contiguous in the hull, so its share of a box is contiguous in that box.
        const std::optional<Box> share = Intersect(tile.box, boxes[i]);
        if (!share) continue;
        const int64_t size = ByteCount(dtype, ElementCount(share->shape));
        reads.push_back({tensor, DensePiece(*share, next)});
        chunks.push_back({tile.job, i, ByteCount(dtype, FlatIndex(boxes[i], share->offset)),
                          ByteSpan(next, size)});
        next += size;
      }
    }
    source.Read(reads, {.buffer_bytes = budget.tile_bytes, .bypass_cache = bypass_cache});
    for (const StreamChunk& chunk : chunks) sink(chunk);
  });
}

StreamRequest WholeTensor(const Source& source, size_t tensor) {
  return {tensor, {WholeBox(source.tensors()[tensor].shape)}};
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
