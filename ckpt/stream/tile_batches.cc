#include "ckpt/stream/tile_batches.h"

#include <atomic>
#include <mutex>
#include <optional>
#include <vector>

#include "ckpt/base/parallel.h"
#include "ckpt/model/tiling.h"

namespace shardkeep {
namespace {

// Makes batches on demand: a list of them all would grow with the checkpoint.
class Batcher {
 public:
  Batcher(std::span<const TileJob> jobs, int64_t batch_bytes)
      : jobs_(jobs), batch_bytes_(batch_bytes) {}

  // Returns the next batch, or an empty one at the end.
  std::vector<Tile> Next() {
    constexpr size_t kMaxTiles = 1024;
    const std::lock_guard lock(mutex_);
    std::vector<Tile> batch;
    for (int64_t bytes = 0; job_ < jobs_.size() && batch.size() < kMaxTiles;) {
      const TileJob& job = jobs_[job_];
      if (!tiling_) {
        tiling_.emplace(job.box, job.dtype, batch_bytes_ * BitsPerElement(job.dtype) / job.bits);
      }
      if (tile_ == tiling_->size()) {
        tiling_.reset();
        tile_ = 0;
        ++job_;
        continue;
      }
      Box box = (*tiling_)[tile_];
      bytes += ElementCount(box.shape) * job.bits / 8;
      if (bytes > batch_bytes_ && !batch.empty()) break;
      batch.push_back({job_, std::move(box)});
      ++tile_;
    }
    return batch;
  }

 private:
  std::span<const TileJob> jobs_;
  int64_t batch_bytes_;
  std::mutex mutex_;
  size_t job_ = 0;
  std::optional<Tiling> tiling_;
  int64_t tile_ = 0;
};

}  // namespace

void ForEachTileBatch(std::span<const TileJob> jobs, int64_t batch_bytes, int threads,
                      const std::function<void(std::span<const Tile>)>& work) {
  Batcher batcher(jobs, batch_bytes);
  std::atomic<bool> failed = false;
  ParallelFor(threads, threads, [&](int64_t) {
    try {
      for (auto batch = batcher.Next(); !batch.empty() && !failed; batch = batcher.Next())
        work(batch);
    } catch (...) {
      failed = true;
      throw;
    }
  });
}

}  // namespace shardkeep
