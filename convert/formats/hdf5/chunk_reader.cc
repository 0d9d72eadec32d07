#include "convert/formats/hdf5/chunk_reader.h"

#include <algorithm>
#include <vector>

#include "ckpt/base/fail.h"
#include "ckpt/base/parallel.h"
#include "ckpt/base/text.h"
#include "ckpt/io/file_util.h"
#include "ckpt/memory/run_map.h"
#include "ckpt/model/tiling.h"
#include "convert/formats/hdf5/filters.h"

namespace shardkeep {
namespace {

// A chunk that is not in memory is read in steps of this size.
constexpr int64_t kStepBytes = 256 * kKiB;
constexpr int64_t kDecodingBytes = 8 * kMiB;
constexpr int64_t kCacheEntryBytes = 384;

// A filter has its input and its output in memory.
int64_t DecodingBytes(const Hdf5Array& array) { return 2 * array.ChunkBytes(); }

int64_t ChunksPerBand(const Hdf5Array& array) {
  const Dims grid = array.Grid();
  // A leading dimension along which chunks have size 1 only puts one band after another.
  size_t d = 0;
  while (d < grid.size() && std::min(array.shape[d], array.chunk_shape[d]) == 1) ++d;
  int64_t count = 1;
  for (++d; d < grid.size(); ++d) count *= grid[d];
  return std::min(count, std::ssize(array.chunks));
}

int64_t BandBytes(const Hdf5Array& array) {
  // This limit keeps the product from overflowing.
  constexpr int64_t kMostChunks = int64_t{1} << 26;
  return std::min(ChunksPerBand(array), kMostChunks) *
         RoundUp(array.ChunkBytes(), kDirectAlignment);
}

// Returns the cells of the grid of chunks that `box` touches.
Box CellsOf(const Hdf5Array& array, Box box) {
  for (size_t d = 0; d < box.shape.size(); ++d) {
    const int64_t end = CeilDiv(box.offset[d] + box.shape[d], array.chunk_shape[d]);
    box.offset[d] /= array.chunk_shape[d];
    box.shape[d] = end - box.offset[d];
  }
  return box;
}

// Returns the row-major index, in the whole grid, of cell `n` of `cells`.
int64_t NthCell(const Hdf5Array& array, const Box& cells, int64_t n) {
  return FlatIndex(WholeBox(array.Grid()), PositionAt(cells, n));
}

// Fills `to` from the chunk that covers the box `stored`, at most kStepBytes at a time. `to` must
// lie inside that box.
void CopyFromChunk(DType dtype, const Box& stored, const ChunkView& view, const Piece& to) {
  const Dims strides = RowMajorStrides(stored.shape);
  const auto span_of = [&](const Box& box) {
    Dims last = box.offset;
    for (size_t d = 0; d < last.size(); ++d) last[d] += box.shape[d] - 1;
    return Range{ByteCount(dtype, Distance(stored.offset, box.offset, strides)),
                 ByteCount(dtype, Distance(stored.offset, last, strides) + 1)};
  };
  std::string scratch;
  const auto copy = [&](const Box& box) {
    auto* data = const_cast<std::byte*>(view(span_of(box), scratch));
    CopyPiece(dtype, {box, data, strides}, SubPiece(to, dtype, box));
  };
  if (span_of(to.box).size() <= kStepBytes) {
    copy(to.box);
    return;
  }
  const Tiling steps(stored, dtype, kStepBytes);
  for (int64_t i = 0; i < steps.size(); ++i) {
    if (const std::optional<Box> part = Intersect(steps[i], to.box)) copy(*part);
  }
}

std::string ReadChunk(const ReadableFile& file, const Hdf5Array& array, const Hdf5Chunk& chunk,
                      bool bypass_cache) {
  std::string stored = ReadRange(file, chunk.bytes, bypass_cache);
  try {
    return UndoFilters(array, chunk, std::move(stored));
  } catch (const Error& error) {
    Fail(ErrorKind::kCorrupt,
         "{}: the chunk {} of dataset {} is damaged: {}. Download or copy the file again.",
         file.path(), FormatBox(array.CellBox(chunk.cell)), Quoted(array.path), error.message());
  }
}

}  // namespace

ChunkReader::Limits ChunkReader::LimitsFor(std::span<const Hdf5Array> arrays) {
  int64_t share = 0;
  for (const Hdf5Array& array : arrays)
    share = std::min(64 * kMiB, share + ByteCount(array.dtype, ElementCount(array.shape)) / 64);
  Limits limits{.band_bytes = std::max(4 * kMiB, share)};
  int64_t entries = 0;
  for (const Hdf5Array& array : arrays) {
    if (array.filters.empty() || array.chunks.empty()) continue;
    const int64_t band = BandBytes(array);
    int64_t& cache =
        band <= limits.band_bytes ? limits.memory_cache_bytes : limits.file_cache_bytes;
    // Some threads are still in one band when others have reached the next.
    cache = std::max(cache, 2 * band);
    entries = std::max(entries, 2 * ChunksPerBand(array));
    const int64_t one = DecodingBytes(array);
    limits.decoding_bytes =
        std::max({limits.decoding_bytes, one, std::min(16 * one, kDecodingBytes)});
  }
  limits.memory_bytes =
      limits.memory_cache_bytes + limits.decoding_bytes + entries * kCacheEntryBytes;
  return limits;
}

ChunkReader::ChunkReader(const Limits& limits)
    : limits_(limits),
      in_memory_(ChunkCache::Medium::kMemory, limits.memory_cache_bytes),
      on_disk_(ChunkCache::Medium::kTemporaryFile, limits.file_cache_bytes) {}

void ChunkReader::Read(const ReadableFile& file, std::span<const Wanted> reads,
                       const ReadOptions& options) {
  // Each concurrent caller keeps more chunks open, so the caches grow by its `buffer_bytes`. The
  // caller has budgeted that much for any reader's buffer, and this reader needs none.
  const int64_t lent = options.buffer_bytes;
  const int64_t all_lent = lent_bytes_ += lent;
  in_memory_.Grow(all_lent);
  on_disk_.Grow(all_lent);
  const auto take_back = [lent](std::atomic<int64_t>* total) { *total -= lent; };
  const std::unique_ptr<std::atomic<int64_t>, decltype(take_back)> loan(&lent_bytes_, take_back);

  std::vector<Box> cells;
  std::vector<int64_t> firsts = {0};
  for (const Wanted& wanted : reads) {
    cells.push_back(CellsOf(*wanted.array, wanted.piece.box));
    firsts.push_back(firsts.back() + ElementCount(cells.back().shape));
  }
  const auto read = [&](int64_t task, bool wait) {
    const size_t i = std::ranges::upper_bound(firsts, task) - firsts.begin() - 1;
    return ReadCell(file, reads[i], NthCell(*reads[i].array, cells[i], task - firsts[i]),
                    options.bypass_cache, wait);
  };
  // Threads in one band want the same chunks. Each postpones a chunk that another is decoding, so
  // that they share the work.
  std::mutex mutex;
  std::vector<int64_t> postponed;
  ParallelFor(firsts.back(), options.threads, [&](int64_t task) {
    if (read(task, false)) return;
    const std::lock_guard lock(mutex);
    postponed.push_back(task);
  });
  for (const int64_t task : postponed) read(task, true);
}

bool ChunkReader::ReadCell(const ReadableFile& file, const Wanted& wanted, int64_t cell,
                           bool bypass_cache, bool wait) {
  const Hdf5Array& array = *wanted.array;
  const Box stored = array.CellBox(cell);
  const Piece to = SubPiece(wanted.piece, array.dtype, *Intersect(stored, wanted.piece.box));
  const auto chunk = std::ranges::lower_bound(array.chunks, cell, {}, &Hdf5Chunk::cell);
  if (chunk == array.chunks.end() || chunk->cell != cell) {
    CopyPiece(array.dtype,
              {to.box, const_cast<char*>(array.values.data()), Dims(stored.shape.size())}, to);
    return true;
  }
  const auto use = [&](const ChunkView& view) { CopyFromChunk(array.dtype, stored, view, to); };
  if (array.filters.empty()) {
    use([&](Range bytes, std::string& scratch) {
      const int64_t start = chunk->bytes.begin;
      scratch = ReadRange(file, {start + bytes.begin, start + bytes.end}, bypass_cache);
      return AsBytes(scratch).data();
    });
    return true;
  }
  const ChunkCache::Request request{
      .key = chunk->bytes.begin,
      .elements = ElementCount(Intersect(stored, WholeBox(array.shape))->shape),
      .wanted = ElementCount(to.box.shape),
      .decode = [&](const auto& take) { Decode(file, array, *chunk, bypass_cache, take); },
      .use = use};
  return (BandBytes(array) <= limits_.band_bytes ? in_memory_ : on_disk_).Serve(request, wait);
}

void ChunkReader::Check(const ReadableFile& file, const Hdf5Array& array,
                        const ReadOptions& options) {
  ParallelFor(std::ssize(array.chunks), options.threads, [&](int64_t i) {
    const Hdf5Chunk& chunk = array.chunks[i];
    if (!array.filters.empty()) {
      Decode(file, array, chunk, options.bypass_cache, [](ByteSpan) {});
      return;
    }
    for (int64_t at = chunk.bytes.begin; at < chunk.bytes.end; at += kMiB)
      ReadRange(file, Intersect(chunk.bytes, {at, at + kMiB}), options.bypass_cache);
  });
}

void ChunkReader::Decode(const ReadableFile& file, const Hdf5Array& array, const Hdf5Chunk& chunk,
                         bool bypass_cache, const std::function<void(ByteSpan)>& use) {
  const int64_t cost = DecodingBytes(array);
  const auto release = [&] {
    const std::lock_guard lock(mutex_);
    decoding_bytes_ -= cost;
    room_.notify_all();
  };
  {
    std::unique_lock lock(mutex_);
    room_.wait(lock, [&] { return decoding_bytes_ + cost <= limits_.decoding_bytes; });
    decoding_bytes_ += cost;
  }
  try {
    use(AsBytes(ReadChunk(file, array, chunk, bypass_cache)));
  } catch (...) {
    release();
    throw;
  }
  release();
}

}  // namespace shardkeep
