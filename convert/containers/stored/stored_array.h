// Describes where the elements of a tensor lie in a checkpoint's files. A driver builds these
// descriptions from its format's index, and hands them to an Assembly (see assembly.h).
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "ckpt/model/box.h"
#include "ckpt/model/dtype.h"

namespace shardkeep {

class Record;

// A strided view of a record, as a PyTorch tensor is a view of its storage. Whoever makes one must
// check that all its elements lie inside the record.
struct StoredArray {
  // The bytes that hold the elements, as FileSet::AddRecord returned them.
  std::shared_ptr<Record> record;
  DType dtype = DType::kU8;
  // The position of the first element in the record. It counts elements, and is not negative.
  int64_t offset = 0;
  Dims shape;
  // The distance between neighbours along each dimension, in elements. None is negative. For a
  // dense array, use RowMajorStrides(shape).
  Dims strides;
  // These flags say what a read must do to the stored elements: swap their bytes, and apply
  // PyTorch's lazy conjugation and negation.
  bool big_endian = false;
  bool conjugate = false;
  bool negate = false;

  friend auto operator<=>(const StoredArray&, const StoredArray&) = default;
};

// Returns a view of the part `box` of `array`. The box must lie inside the array's shape.
StoredArray Slice(const StoredArray& array, const Box& box);

// Returns whether the elements of `array` are stored in row-major order with no gaps.
bool IsRowMajor(const StoredArray& array);
// Returns whether the dimensions of `array` are stored in another order than its shape lists them.
bool IsTransposed(const StoredArray& array);

// One stored piece of a tensor. `box` says which part of the whole tensor it is, and `array`, which
// has the box's shape, says where its elements lie.
struct Chunk {
  Box box;
  StoredArray array;
};

// Returns the only chunk of a tensor that is all of `array`.
Chunk WholeChunk(StoredArray array);

// Returns the chunks for a part of a tensor that lies in a flat buffer, as in ZeRO. The range
// `elements` of `box`, counted in row-major order, is stored in `flat` from its element `from` on.
// Throws Error (kCorrupt), naming the file, if `flat` is too short or is not row-major.
std::vector<Chunk> FlatChunks(const Box& box, Range elements, const StoredArray& flat,
                              int64_t from);

// A chunk whose array is looked up only when it is first needed. Use it if finding each array takes
// a read, which would make opening slow. `file` is the number of its file in the FileSet. `locate`
// returns an array of the box's shape, and may be called on any thread.
struct LazyChunk {
  Box box;
  size_t file = 0;
  std::function<StoredArray()> locate;
};

}  // namespace shardkeep
