// Keeps the chunks of one tensor compactly, and finds those that a read touches.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

#include "ckpt/model/tensor.h"
#include "convert/containers/stored/stored_array.h"

namespace shardkeep {

// The chunks that cover one tensor. Each method must be given that tensor, and is safe to call from
// any thread.
class ChunkList {
 public:
  // Returns the array of a chunk. Throws Error (kCorrupt) if a lazy chunk turns out to have another
  // dtype or shape than expected.
  using Locator = std::function<StoredArray()>;
  using Visitor = std::function<void(const Box& box, size_t file, const Locator& locate)>;

  ChunkList() = default;
  // The `chunks` must be sorted by their boxes, and none may be empty.
  ChunkList(const TensorInfo& tensor, std::vector<Chunk> chunks);
  ChunkList(const TensorInfo& tensor, std::vector<LazyChunk> chunks);

  size_t lazy_count() const { return lazy_.size(); }
  bool IsTransposed(const TensorInfo& tensor) const;

  // Calls `visit` for each chunk that overlaps `within`, with the chunk's whole box. A copy of the
  // locator stays valid as long as the list and `tensor` do.
  void ForEach(const TensorInfo& tensor, const Box& within, const Visitor& visit) const;

 private:
  // A range of the tensor's row-major elements that are consecutive in one record too. ZeRO 3 has
  // one for each rank and parameter, and as Chunks those would take gigabytes.
  struct FlatRun {
    // The index after the range's last element. A range begins where the previous one ends.
    int64_t end = 0;
    int64_t offset = 0;
    std::shared_ptr<Record> record;
  };

  struct Lazy {
    LazyChunk chunk;
    mutable StoredArray array;
  };

  const StoredArray& Locate(const TensorInfo& tensor, const Lazy& lazy) const;
  void ForEachOfFlatRuns(const TensorInfo& tensor, const Box& within, const Visitor& visit) const;

  // At most one of the next three lists has entries.
  std::vector<FlatRun> flat_runs_;
  std::vector<Chunk> chunks_;
  std::vector<Lazy> lazy_;
};

}  // namespace shardkeep
