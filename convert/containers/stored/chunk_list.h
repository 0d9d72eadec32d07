#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

#include "ckpt/model/tensor.h"
#include "convert/containers/stored/stored_array.h"

namespace shardkeep {

// The chunks that cover one tensor. Its methods are given that tensor, and are safe from any
// thread.
class ChunkList {
 public:
  // Throws Error (kCorrupt) if what it finds is not what was expected there.
  using Locator = std::function<StoredArray()>;
  using Visitor = std::function<void(const Box& box, size_t file, const Locator& locate)>;

  ChunkList() = default;
  // The chunks are sorted by their boxes, and none is empty.
  ChunkList(const TensorInfo& tensor, std::vector<Chunk> chunks);
  ChunkList(const TensorInfo& tensor, std::vector<LazyChunk> chunks);

  size_t lazy_count() const { return lazy_.size(); }
  bool IsTransposed(const TensorInfo& tensor) const;

  // Visits, whole, those that have an element in `within`. A copy of the locator lasts as long as
  // the list and the tensor.
  void ForEach(const TensorInfo& tensor, const Box& within, const Visitor& visit) const;

 private:
  // Row-major elements of the tensor that follow each other in a record too. ZeRO 3 has one for
  // each rank and parameter, and as boxes those would take gigabytes.
  struct FlatRun {
    int64_t end = 0;  // It begins where the one before it ends.
    int64_t offset = 0;
    std::shared_ptr<Record> record;
  };

  struct Lazy {
    LazyChunk chunk;
    mutable StoredArray array;
  };

  const StoredArray& Locate(const TensorInfo& tensor, const Lazy& lazy) const;
  void ForEachOfFlatRuns(const TensorInfo& tensor, const Box& within, const Visitor& visit) const;

  // At most one of these is not empty.
  std::vector<FlatRun> flat_runs_;
  std::vector<Chunk> chunks_;
  std::vector<Lazy> lazy_;
};

}  // namespace shardkeep
