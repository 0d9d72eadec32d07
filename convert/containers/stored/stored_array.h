// Where the elements of other tools' tensors lie in their files.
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

// A strided view of a record, all of which lies inside it.
struct StoredArray {
  std::shared_ptr<Record> record;
  DType dtype = DType::kU8;
  int64_t offset = 0;  // Like the strides, in elements, and not negative.
  Dims shape;
  Dims strides;
  // What has yet to be done to the stored bytes.
  bool big_endian = false;
  bool conjugate = false;
  bool negate = false;

  friend auto operator<=>(const StoredArray&, const StoredArray&) = default;
};

// The part `box` of `array`, which it must fit.
StoredArray Slice(const StoredArray& array, const Box& box);

bool IsRowMajor(const StoredArray& array);
// Whether its dimensions are stored in another order than they are listed in.
bool IsTransposed(const StoredArray& array);

// A box of a logical tensor, and an array of the box's shape that holds it.
struct Chunk {
  Box box;
  StoredArray array;
};

Chunk WholeChunk(StoredArray array);

// For tensors in flat buffers: the row-major `elements` of `box` are the row-major elements of
// `flat` from `from` on. Throws Error (kCorrupt), naming the file, if `flat` has too few or gaps.
std::vector<Chunk> FlatChunks(const Box& box, Range elements, const StoredArray& flat,
                              int64_t from);

// A chunk whose place in `file` is looked up only when it is needed, on any thread.
struct LazyChunk {
  Box box;
  size_t file = 0;
  std::function<StoredArray()> locate;
};

}  // namespace shardkeep
