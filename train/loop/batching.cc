#include "train/loop/batching.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "train/data/zig_zag.h"
#include "train/device/ops.h"

namespace shardkeep::train {

Rows Rows::OfOneEach(Range samples, SampleSize capacity) {
  Rows rows{std::vector<int64_t>(samples.size() + 1), capacity};
  std::iota(rows.cuts.begin(), rows.cuts.end(), samples.begin);
  return rows;
}

std::vector<MicroBatch> AssignMicroBatches(const Rows& rows, int64_t micro_batch,
                                           const DeviceMesh& mesh,
                                           const std::function<Sample(int64_t)>& read) {
  const int64_t count = std::ssize(rows.cuts) - 1;
  const auto cut = [&](int64_t row) { return rows.cuts[std::min(row, count)]; };
  std::vector<MicroBatch> batches;
  for (int64_t turn = 0; turn < count; turn += micro_batch * mesh.size(Axis::kDp)) {
    const int64_t row = turn + mesh.local_rank(Axis::kDp) * micro_batch;
    std::vector<Sample> samples;
    for (int64_t i = cut(row); i < cut(row + micro_batch); ++i) samples.push_back(read(i));
    if (samples.empty())
      std::ranges::fill(samples.emplace_back(read(cut(count) - 1)).labels, kNoLabel);
    batches.push_back(Pack(samples, cut(row),
                           {micro_batch * rows.capacity.ids, micro_batch * rows.capacity.source}));
  }
  return batches;
}

std::vector<MicroBatch> ShardForContext(std::vector<MicroBatch> whole, const DeviceMesh& mesh,
                                        int32_t pad_id) {
  const ZigZag split(mesh.size(Axis::kCp));
  for (MicroBatch& batch : whole)
    batch = split.Shard(std::move(batch), mesh.local_rank(Axis::kCp), pad_id);
  return whole;
}

}  // namespace shardkeep::train
