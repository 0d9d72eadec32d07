#include "ckpt/stream/stream.h"

#include <algorithm>
#include <mutex>
#include <optional>
#include <tuple>

#include "ckpt/base/parallel.h"
#include "ckpt/io/file_system.h"
#include "ckpt/memory/buffer_pool.h"
#include "ckpt/stream/file_order.h"
#include "ckpt/stream/shared_reads.h"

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

using Sink = std::function<void(const StreamChunk&)>;

class Streamer {
 public:
  Streamer(const Source& source, std::span<const StreamRequest> requests,
           const StreamBudget& budget, const Sink& sink, const StreamOptions& options)
      : source_(source),
        requests_(requests),
        budget_(budget),
        sink_(sink),
        options_(options),
        groups_(GroupSharedReads(source, requests, budget)) {
    jobs_.reserve(groups_.size());
    for (const std::vector<size_t>& group : groups_) {
      TileJob& job = jobs_.emplace_back(JobFor(TensorOf(group[0]), requests[group[0]].boxes));
      for (const size_t other : std::span(group).subspan(1))
        job.bits += BitsPerElement(TensorOf(other).dtype);
    }
  }

  void Run() {
    if (std::optional<FileOrder> order = PlanFileOrder()) {
      while (const std::optional<FileOrder::Round> round = order->Next()) RunRound(*order, *round);
    } else if (options_.order == StreamOrder::kWithinEach) {
      ParallelFor(std::ssize(jobs_), budget_.threads, [&](int64_t job) { RunJobs(job, 1, 1); });
    } else {
      RunJobs(0, jobs_.size(), budget_.threads);
    }
  }

 private:
  const TensorInfo& TensorOf(size_t request) const {
    return source_.tensors()[requests_[request].tensor];
  }

  int64_t BytesOf(std::span<const Tile> tiles) const {
    int64_t bytes = 0;
    for (const Tile& tile : tiles) bytes += ElementCount(tile.box.shape) * jobs_[tile.job].bits / 8;
    return bytes;
  }

  // Reads `tiles` into `memory`, and returns the chunks that are there then.
  std::vector<StreamChunk> Read(std::span<const Tile> tiles, std::byte* memory,
                                ReadOptions options) const {
    Batch batch{memory};
    for (const Tile& tile : tiles) {
      for (const size_t request : groups_[tile.job])
        batch.Add(source_, request, requests_[request], tile.box);
    }
    options.bypass_cache = options_.bypass_cache;
    source_.Read(batch.reads, options);
    return std::move(batch.chunks);
  }

  // Reads `count` jobs from `first` on, as they come.
  void RunJobs(size_t first, size_t count, int threads) {
    const auto run = [&](std::span<const Tile> batch) {
      std::vector<Tile> tiles(batch.begin(), batch.end());
      for (Tile& tile : tiles) tile.job += first;
      const BufferPool::Lease buffer = buffers_.Take(BytesOf(tiles));
      for (const StreamChunk& chunk :
           Read(tiles, buffer.data(), {.buffer_bytes = budget_.tile_bytes})) {
        sink_(chunk);
      }
    };
    ForEachTileBatch(std::span(jobs_).subspan(first, count), budget_.tile_bytes, threads, run);
  }

  // Returns whether the requests want so small a share of their tensors that it lies in few files.
  // Planning would then cost more than it saves, as it goes through all pieces of those tensors.
  bool WantsLittle() const {
    constexpr double kFewFiles = 8;
    double wanted = 0;
    double whole = 0;
    for (size_t job = 0; job < jobs_.size(); ++job) {
      wanted += static_cast<double>(ElementCount(jobs_[job].box.shape));
      whole += static_cast<double>(ElementCount(TensorOf(groups_[job][0]).shape));
    }
    return wanted < whole &&
           wanted * static_cast<double>(source_.contents().files.size()) <= kFewFiles * whole;
  }

  std::optional<FileOrder> PlanFileOrder() const {
    if (jobs_.empty() || budget_.window_bytes == 0 || !HasManyFiles(source_) || WantsLittle())
      return std::nullopt;
    const auto places_of = [&](size_t job) {
      std::vector<PiecePlace> places;
      for (const size_t request : groups_[job]) {
        if (places.empty()) places = StoredPlaces(source_, requests_[request].tensor);
      }
      return places;
    };
    const auto reads_of = [&](size_t job, const Box& piece) {
      const auto overlaps = [&](const Box& box) { return Intersect(box, piece).has_value(); };
      return std::ssize(groups_[job]) *
             std::ranges::count_if(requests_[groups_[job][0]].boxes, overlaps);
    };
    // The readers also get the tiles that the budget has for each thread, which are not used here.
    const int64_t lent_bytes = budget_.window_bytes / 4;
    return FileOrder::Plan(jobs_,
                           {.file_count = source_.contents().files.size(),
                            .places_of = places_of,
                            .reads_of = reads_of,
                            .order = options_.order,
                            .window_bytes = budget_.window_bytes - lent_bytes,
                            .reader_bytes = lent_bytes + 6 * budget_.threads * budget_.tile_bytes,
                            .tile_bytes = budget_.tile_bytes,
                            .bytes_per_seam = kDirectAlignment + 256});
  }

  void RunRound(const FileOrder& order, const FileOrder::Round& round) {
    std::vector<int64_t> offsets = {0};
    for (const FileOrder::Batch& batch : round.narrow)
      offsets.push_back(offsets.back() + BytesOf(batch));
    const BufferPool::Lease window = buffers_.Take(offsets.back() + BytesOf(round.wide));
    std::mutex mutex;
    std::vector<StreamChunk> chunks;
    order.Read(round, [&](size_t i, const FileOrder::Batch& batch, const ReadOptions& options) {
      const std::vector<StreamChunk> read = Read(batch, window.data() + offsets[i], options);
      const std::lock_guard lock(mutex);
      for (const StreamChunk& chunk : read) AddInParts(chunk, chunks);
    });
    Deliver(chunks);
  }

  void AddInParts(const StreamChunk& chunk, std::vector<StreamChunk>& chunks) const {
    for (int64_t at = 0; at < std::ssize(chunk.data); at += budget_.tile_bytes) {
      const int64_t size = std::min(budget_.tile_bytes, std::ssize(chunk.data) - at);
      chunks.push_back(
          {chunk.request, chunk.box, chunk.position + at, chunk.data.subspan(at, size)});
    }
  }

  // Gives `chunks` to the sink in the order of the output, so that neighbours share their writes.
  void Deliver(std::vector<StreamChunk>& chunks) const {
    std::ranges::sort(chunks, {}, [](const StreamChunk& chunk) {
      return std::tuple(chunk.request, chunk.box, chunk.position);
    });
    std::vector<size_t> bounds = {0};
    int64_t bytes = 0;
    for (size_t i = 0; i < chunks.size(); bytes += std::ssize(chunks[i++].data)) {
      const bool must_follow = options_.order == StreamOrder::kWithinEach && i > 0 &&
                               chunks[i - 1].request == chunks[i].request;
      if (bytes < budget_.tile_bytes || must_follow) continue;
      bounds.push_back(i);
      bytes = 0;
    }
    bounds.push_back(chunks.size());
    ParallelFor(std::ssize(bounds) - 1, budget_.threads, [&](int64_t part) {
      for (size_t i = bounds[part]; i < bounds[part + 1]; ++i) sink_(chunks[i]);
    });
  }

  const Source& source_;
  std::span<const StreamRequest> requests_;
  const StreamBudget& budget_;
  const Sink& sink_;
  const StreamOptions& options_;
  std::vector<std::vector<size_t>> groups_;  // The requests of each job.
  std::vector<TileJob> jobs_;
  BufferPool buffers_;
};

}  // namespace

void Stream(const Source& source, std::span<const StreamRequest> requests,
            const StreamBudget& budget, const Sink& sink, const StreamOptions& options) {
  Streamer(source, requests, budget, sink, options).Run();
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
