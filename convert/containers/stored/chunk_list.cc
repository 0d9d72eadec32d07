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

bool IsStretch(const Chunk& chunk, const Box& whole) {
  const StoredArray& array = chunk.array;
  return !array.big_endian && !array.conjugate && !array.negate && IsRowMajor(array) &&
         IsContiguousIn(chunk.box, whole);
}

}  // namespace

ChunkList::ChunkList(const TensorInfo& tensor, std::vector<Chunk> chunks) {
  const Box whole = WholeBox(tensor.shape);
  if (!std::ranges::all_of(chunks, [&](const Chunk& chunk) { return IsStretch(chunk, whole); })) {
    chunks_ = std::move(chunks);
    return;
  }
  int64_t end = 0;
  int64_t stored_end = 0;
  for (const auto& [box, array] : chunks) {
    if (stretches_.empty() || stretches_.back().record != array.record ||
        array.offset != stored_end) {
      stretches_.push_back({0, array.offset, array.record});
    }
    stretches_.back().end = end += ElementCount(box.shape);
    stored_end = array.offset + ElementCount(box.shape);
  }
  stretches_.shrink_to_fit();
}

ChunkList::ChunkList(const TensorInfo&, std::vector<LazyChunk> chunks) {
  lazy_.reserve(chunks.size());
  for (LazyChunk& chunk : chunks) lazy_.push_back({std::move(chunk)});
}

// A tensor's chunks were all cut from tensors that lay alike.
bool ChunkList::IsTransposed(const TensorInfo& tensor) const {
  if (!lazy_.empty()) return shardkeep::IsTransposed(Locate(tensor, lazy_[0]));
  return !chunks_.empty() && shardkeep::IsTransposed(chunks_[0].array);
}

void ChunkList::ForEach(const TensorInfo& tensor, const Box& within, const Visitor& visit) const {
  if (!stretches_.empty()) ForEachOfStretches(tensor, within, visit);
  for (const Chunk& chunk : chunks_) {
    if (Overlap(chunk.box, within))
      visit(chunk.box, chunk.array.record->place().file, [&chunk] { return chunk.array; });
  }
  for (const Lazy& lazy : lazy_) {
    if (!Overlap(lazy.chunk.box, within)) continue;
    visit(lazy.chunk.box, lazy.chunk.file, [this, &tensor, &lazy] { return Locate(tensor, lazy); });
  }
}

void ChunkList::ForEachOfStretches(const TensorInfo& tensor, const Box& within,
                                   const Visitor& visit) const {
  const Box whole = WholeBox(tensor.shape);
  Dims corner = within.offset;
  for (size_t d = 0; d < corner.size(); ++d) corner[d] += within.shape[d] - 1;
  const int64_t last = FlatIndex(whole, corner);
  auto stretch =
      std::ranges::upper_bound(stretches_, FlatIndex(whole, within.offset), {}, &Stretch::end);
  int64_t begin = stretch == stretches_.begin() ? 0 : std::prev(stretch)->end;
  for (; begin <= last; begin = (stretch++)->end) {
    for (const Box& box : FlatRangeBoxes(whole, {begin, stretch->end})) {
      if (!Overlap(box, within)) continue;
      const StoredArray array{stretch->record, tensor.dtype,
                              stretch->offset + FlatIndex(whole, box.offset) - begin, box.shape,
                              RowMajorStrides(box.shape)};
      visit(box, stretch->record->place().file, [array] { return StoredArray(array); });
    }
  }
}

const StoredArray& ChunkList::Locate(const TensorInfo& tensor, const Lazy& lazy) const {
  // A lock for each would add a tenth to the memory of millions of them.
  static std::array<std::mutex, 61> locks;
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
