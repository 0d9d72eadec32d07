#include "convert/model/megatron/bucket_layout.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/stream/stream.h"
#include "convert/model/megatron/bucket_inventory.h"
#include "convert/model/megatron/masters.h"
#include "convert/model/megatron/optimizer_keys.h"

namespace shardkeep::megatron {
namespace {

// Each parameter starts at a multiple of this many elements within its bucket.
constexpr int64_t kAlignment = 64;
constexpr int64_t kSampleElements = 256;

int64_t SizeOf(const Shard& shard) {
  return ElementCount(shard.boxes[0].shape) * std::ssize(shard.boxes);
}

// Tries to lay a pipeline's shards into its buffers. The buffers' sizes say where one stage ends
// and the next begins, so uneven and interleaved pipelines need no rules of their own.
class Walk {
 public:
  Walk(const Source& source, const Inventory& inventory, DType dtype,
       const std::vector<Shard>& shards)
      : source_(source), inventory_(inventory), dtype_(dtype), shards_(shards) {}

  // Lays the shards into the buffers of `stages`. Returns false if they do not fit, and `problem()`
  // then says where.
  bool Run(std::map<int64_t, std::vector<Buffer>> stages) {
    // The shards are in the reverse of the model's order, so the stages are visited backwards,
    // round and round. A stage is skipped if its next buffer does not fit, as when its layers have
    // no experts.
    auto stage = stages.end();
    for (size_t passed = 0; passed < stages.size();) {
      stage = std::prev(stage == stages.begin() ? stages.end() : stage);
      std::vector<Buffer>& buffers = stage->second;
      const bool filled = !buffers.empty() && TryToFill(buffers.back());
      if (filled) buffers.pop_back();
      passed = filled ? 0 : passed + 1;
    }
    if (!std::ranges::all_of(stages, [](const auto& left) { return left.second.empty(); }))
      return false;
    return next_ == shards_.size() || Stop("no bucket is left for " + Describe(shards_[next_]));
  }

  const std::vector<PlacedBox>& boxes() const { return boxes_; }
  const std::string& problem() const { return problem_; }
  size_t furthest() const { return furthest_; }

 private:
  bool TryToFill(const Buffer& buffer) {
    const size_t next = next_;
    const size_t placed = boxes_.size();
    if (std::ranges::all_of(buffer.buckets,
                            [&](size_t bucket) { return Fill(bucket, buffer.is_coalesced); })) {
      return true;
    }
    next_ = next;
    boxes_.resize(placed);
    return false;
  }

  bool Fill(size_t bucket, bool is_coalesced) {
    const TensorInfo& masters = source_.tensors()[MastersOf(bucket)];
    int64_t origin = 0;
    for (int64_t end = 0; end < masters.shape[0];) {
      int64_t start = origin + RoundUp(end - origin, kAlignment);
      // A bucket may end in padding, as the one before a tied embedding's bucket does.
      const bool may_end = start == masters.shape[0];
      if (next_ == shards_.size())
        return may_end || Stop(Quoted(masters.name) + " holds more than the known weights");
      const Shard& shard = shards_[next_];
      // Where buckets are stored end to end, the first parameter of a bucket follows the previous
      // bucket without alignment.
      const bool opens = is_coalesced && start != end && Matches(shard, bucket, end);
      const bool follows = Matches(shard, bucket, start);
      if (!opens && may_end) return true;
      if (opens == follows) {
        return Stop(fmt::format("{} {} at element {} of {}", Describe(shard),
                                opens ? "fits in two places" : "does not match the master weights",
                                start, Quoted(masters.name)));
      }
      if (opens) start = origin = end;
      end = Place(shard, bucket, start);
    }
    return true;
  }

  bool Matches(const Shard& shard, size_t bucket, int64_t start) const {
    const size_t masters = MastersOf(bucket);
    const TensorInfo& flat = source_.tensors()[masters];
    if (SizeOf(shard) > flat.shape[0] - start) return false;
    for (const Box& box : shard.boxes) {
      const int64_t size = ElementCount(box.shape);
      const int64_t head = std::min(size, kSampleElements);
      for (const Range range : {Range{0, head}, Range{std::max(head, size - head), size}}) {
        if (range.empty()) continue;
        const Range in_bucket{start + range.begin, start + range.end};
        if (!RoundTo({flat.dtype, ReadFlat(source_, masters, WholeBox(flat.shape), in_bucket)},
                     dtype_,
                     {source_.tensors()[shard.weight].dtype,
                      ReadFlat(source_, shard.weight, box, range)})) {
          return false;
        }
      }
      start += size;
    }
    return true;
  }

  int64_t Place(const Shard& shard, size_t bucket, int64_t offset) {
    for (const Box& box : shard.boxes) {
      if (!shard.is_replica) boxes_.push_back({shard.weight, box, bucket, offset});
      offset += ElementCount(box.shape);
    }
    ++next_;
    return offset;
  }

  // Records `problem` and returns false. The problem of the attempt that came furthest is kept,
  // since it explains the failure best.
  bool Stop(std::string problem) {
    if (problem_.empty() || next_ > furthest_) {
      furthest_ = next_;
      problem_ = std::move(problem);
    }
    return false;
  }

  size_t MastersOf(size_t bucket) const {
    return inventory_.buckets[bucket].at(std::string(kMaster));
  }

  std::string Describe(const Shard& shard) const {
    return Quoted(source_.tensors()[shard.weight].name) + FormatBox(shard.boxes[0]);
  }

  const Source& source_;
  const Inventory& inventory_;
  DType dtype_;
  const std::vector<Shard>& shards_;
  size_t next_ = 0;
  std::vector<PlacedBox> boxes_;
  size_t furthest_ = 0;
  std::string problem_;
};

// Returns where the shards of `pipeline` lie in its buckets. The arguments do not say reliably
// which kinds of module a model was built from, so every ModuleStyle is tried.
std::vector<PlacedBox> PlacePipeline(const Source& source, const Inventory& inventory,
                                     const Pipeline& pipeline) {
  std::vector<std::vector<Shard>> orders;
  for (const ModuleStyle style :
       {ModuleStyle{false, false}, {true, false}, {false, true}, {true, true}}) {
    std::vector<Shard> order = ExpectedShards(source, inventory, pipeline, style);
    if (std::ranges::count(orders, order) == 0) orders.push_back(std::move(order));
  }
  std::optional<std::vector<PlacedBox>> found;
  std::pair<size_t, std::string> best;
  for (const std::vector<Shard>& order : orders) {
    Walk walk(source, inventory, pipeline.dtype, order);
    if (!walk.Run(inventory.pipelines.at(pipeline))) {
      best = std::max(best, {walk.furthest(), walk.problem()});
    } else if (found) {
      FailUnproved(source, "some weights are equal, so that two orders of parameters fit");
    } else {
      found = walk.boxes();
    }
  }
  if (!found) FailUnproved(source, best.second);
  return std::move(*found);
}

}  // namespace

BucketLayout FindBucketLayout(const Source& source) {
  Inventory inventory = TakeInventory(source);
  BucketLayout layout;
  for (const auto& [pipeline, stages] : inventory.pipelines) {
    for (PlacedBox& placed : PlacePipeline(source, inventory, pipeline)) {
      layout.dtypes[placed.weight] = pipeline.dtype;
      layout.boxes.push_back(std::move(placed));
    }
  }
  layout.buckets = std::move(inventory.buckets);
  return layout;
}

}  // namespace shardkeep::megatron
