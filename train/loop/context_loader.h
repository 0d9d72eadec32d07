// Gives each context-parallel rank its share of a Loader's batches.
#pragma once

#include <cstdint>
#include <utility>

#include "train/loop/batching.h"
#include "train/loop/loader.h"

namespace shardkeep::train {

// Wraps a Loader, pads each sequence, and splits it as ZigZag describes. It has no position of its
// own and reads nothing ahead. The ranks of a context-parallel group each read their group's
// samples, which come out the same, so nothing is sent between them.
class ContextLoader {
 public:
  // The loader borrows `packed` and `mesh`.
  ContextLoader(const Loader& packed, const DeviceMesh& mesh, int32_t pad_id)
      : packed_(packed), mesh_(mesh), pad_id_(pad_id) {}

  GlobalBatch Next() const { return Shard(packed_.Next(mesh_)); }
  GlobalBatch Validation(int64_t first_sample) const {
    return Shard(packed_.Validation(first_sample, mesh_));
  }

 private:
  GlobalBatch Shard(GlobalBatch batch) const {
    batch.micro_batches = ShardForContext(std::move(batch.micro_batches), mesh_, pad_id_);
    return batch;
  }

  const Loader& packed_;
  const DeviceMesh& mesh_;
  int32_t pad_id_;
};

}  // namespace shardkeep::train
