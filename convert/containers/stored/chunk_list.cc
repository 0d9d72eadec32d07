#include "convert/containers/stored/chunk_list.h"

#include <algorithm>
#include <array>
#include <mutex>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/containers/stored/record.h"

namespace shardkeep {
namespace {

bool IsFlatRun(const Chunk& chunk, const Box& whole) {
  const StoredArray& array = chunk.array;
  return !array.big_endian && !array.conjugate && !array.negate && IsRowMajor(array) &&
         IsContiguousIn(chunk.box, whole);
}

}  // namespace

ChunkList::ChunkList(const TensorInfo& tensor, std::vector<Chunk> chunks) {
  const Box whole = WholeBox(tensor.shape);
  if (!std::ranges::all_of(chunks, [&](const Chunk& chunk) { return IsFlatRun(chunk, whole); })) {
    chunks_ = std::move(chunks);
    return;
  }
  int64_t end = 0;
  int64_t stored_end = 0;
  for (const auto& [box, array] : chunks) {
    if (flat_runs_.empty() || flat_runs_.back().record != array.record ||
        array.offset != stored_end) {
      flat_runs_.push_back({0, array.offset, array.record});
    }
    flat_runs_.back().end = end += ElementCount(box.shape);
    stored_end = array.offset + ElementCount(box.shape);
  }
  flat_runs_.shrink_to_fit();
}

ChunkList::ChunkList(const TensorInfo&, std::vector<LazyChunk> chunks) {
  lazy_.reserve(chunks.size());
  for (LazyChunk& chunk : chunks) lazy_.push_back({std::move(chunk)});
}

// Only the first chunk is examined, since all were cut from tensors with the same memory layout.
bool ChunkList::IsTransposed(const TensorInfo& tensor) const {
  if (!lazy_.empty()) return shardkeep::IsTransposed(Locate(tensor, lazy_[0]));
  return !chunks_.empty() && shardkeep::IsTransposed(chunks_[0].array);
}

void ChunkList::ForEach(const TensorInfo& tensor, const Box& within, const Visitor& visit) const {
  if (!flat_runs_.empty()) ForEachOfFlatRuns(tensor, within, visit);
  for (const Chunk& chunk : chunks_) {
    if (Overlap(chunk.box, within))
      visit(chunk.box, chunk.array.record->place().file, [&chunk] { return chunk.array; });
  }
  for (const Lazy& lazy : lazy_) {
    if (!Overlap(lazy.chunk.box, within)) continue;
    visit(lazy.chunk.box, lazy.chunk.file, [this, &tensor, &lazy] { return Locate(tensor, lazy); });
  }
}

void ChunkList::ForEachOfFlatRuns(const TensorInfo& tensor, const Box& within,
                                  const Visitor& visit) const {
  const Box whole = WholeBox(tensor.shape);
  Dims corner = within.offset;
  for (size_t d = 0; d < corner.size(); ++d) corner[d] += within.shape[d] - 1;
  const int64_t last = FlatIndex(whole, corner);
  auto run =
      std::ranges::upper_bound(flat_runs_, FlatIndex(whole, within.offset), {}, &FlatRun::end);
  int64_t begin = run == flat_runs_.begin() ? 0 : std::prev(run)->end;
  for (; begin <= last; begin = (run++)->end) {
    for (const Box& box : FlatRangeBoxes(whole, {begin, run->end})) {
      if (!Overlap(box, within)) continue;
      const StoredArray array{run->record, tensor.dtype,
                              run->offset + FlatIndex(whole, box.offset) - begin, box.shape,
                              RowMajorStrides(box.shape)};
      visit(box, run->record->place().file, [array] { return StoredArray(array); });
    }
  }
}

const StoredArray& ChunkList::Locate(const TensorInfo& tensor, const Lazy& lazy) const {
  // The chunks share their locks, since one lock each would add a tenth to the memory of millions.
  static std::array<std::mutex, 1021> locks;
  const std::lock_guard lock(locks[reinterpret_cast<uintptr_t>(&lazy) % locks.size()]);
  if (lazy.array.record) return lazy.array;
  const Box& box = lazy.chunk.box;
  StoredArray array = lazy.chunk.locate();
  if (array.dtype != tensor.dtype || array.shape != box.shape) {
    Fail(ErrorKind::kCorrupt,
         "{}: the piece {} of tensor {} should be {}, but is {}. The files may be from different "
         "saves; copy them again.",
         array.record->path(), FormatBox(box), Quoted(tensor.name),
         FormatType({"", tensor.dtype, box.shape}), FormatType({"", array.dtype, array.shape}));
  }
  array.record->NameAfter(tensor.name);
  lazy.array = std::move(array);
  return lazy.array;
}

}  // namespace shardkeep
