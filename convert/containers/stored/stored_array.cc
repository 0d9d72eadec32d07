#include "convert/containers/stored/stored_array.h"

#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/containers/stored/record.h"

namespace shardkeep {

StoredArray Slice(const StoredArray& array, const Box& box) {
  StoredArray part = array;
  for (size_t d = 0; d < box.shape.size(); ++d) part.offset += box.offset[d] * array.strides[d];
  part.shape = box.shape;
  return part;
}

bool IsRowMajor(const StoredArray& array) {
  const Dims dense = RowMajorStrides(array.shape);
  for (size_t d = 0; d < dense.size(); ++d) {
    if (array.shape[d] > 1 && array.strides[d] != dense[d]) return ElementCount(array.shape) == 0;
  }
  return true;
}

bool IsTransposed(const StoredArray& array) {
  int64_t outer = 0;
  for (size_t d = 0; d < array.shape.size(); ++d) {
    if (array.shape[d] <= 1 || array.strides[d] == 0) continue;
    if (outer != 0 && array.strides[d] > outer) return true;
    outer = array.strides[d];
  }
  return false;
}

Chunk WholeChunk(StoredArray array) { return {WholeBox(array.shape), std::move(array)}; }

std::vector<Chunk> FlatChunks(const Box& box, Range elements, const StoredArray& flat,
                              int64_t from) {
  std::vector<Chunk> chunks;
  if (elements.empty()) return chunks;
  const int64_t count = ElementCount(flat.shape);
  if (!IsRowMajor(flat) || from < 0 || from > count || elements.size() > count - from) {
    Fail(
        ErrorKind::kCorrupt,
        "{}: a flat buffer has the shape {}, but {} are expected from element {} on. The files may "
        "be from different saves; copy them again.",
        flat.record->path(), FormatShape(flat.shape), Counted(elements.size(), "value"), from);
  }
  for (Box& part : FlatRangeBoxes(box, elements)) {
    StoredArray array = flat;
    array.offset += from;
    array.shape = part.shape;
    array.strides = RowMajorStrides(part.shape);
    from += ElementCount(part.shape);
    chunks.push_back({std::move(part), std::move(array)});
  }
  return chunks;
}

}  // namespace shardkeep
