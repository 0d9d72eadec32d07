#include "convert/model/megatron/bucket_inventory.h"

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

#include <fmt/core.h>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/memory/cast.h"
#include "convert/containers/pickle/python.h"
#include "convert/model/megatron/optimizer_keys.h"

namespace shardkeep::megatron {
namespace {

struct BufferId {
  int64_t chain = 0;
  int64_t group = 0;
  int64_t index = 0;
  std::string dtypes;

  friend auto operator<=>(const BufferId&, const BufferId&) = default;
};

using StoredBuffer = std::map<std::optional<int64_t>, BucketTensors>;

std::map<BufferId, StoredBuffer> ListBuffers(const Source& source) {
  std::map<BufferId, StoredBuffer> buffers;
  for (size_t i = 0; i < source.tensors().size(); ++i) {
    const std::optional<GroupKey> group = GroupKey::Parse(source.tensors()[i].name);
    const std::optional<BucketKey> key = group ? BucketKey::Parse(group->rest) : std::nullopt;
    if (!group || !key) continue;
    const BufferId id{group->chain.value_or(0), group->group, key->buffer, key->dtypes};
    buffers[id][key->bucket][key->state] = i;
  }
  return buffers;
}

// Throws unless `bucket` has floating-point master weights, and flat tensors of one size with the
// same states and dtypes as the bucket `first`.
void CheckBucket(const Source& source, const BucketTensors& bucket, const BucketTensors& first) {
  const std::string name = Quoted(source.tensors()[bucket.begin()->second].name);
  const auto master = bucket.find(std::string(kMaster));
  if (master == bucket.end() || !IsCastable(source.tensors()[master->second].dtype))
    FailUnproved(source, fmt::format("there are no floating master weights beside {}", name));
  const Dims& shape = source.tensors()[master->second].shape;
  const auto alike = [&](const auto& a, const auto& b) {
    const TensorInfo& tensor = source.tensors()[a.second];
    return a.first == b.first && tensor.dtype == source.tensors()[b.second].dtype &&
           ElementsPerPack(tensor.dtype) == 1 && tensor.shape == shape;
  };
  if (shape.size() != 1 || !std::ranges::equal(bucket, first, alike))
    FailUnproved(source, fmt::format("the states beside {} are not flat and alike", name));
}

DType TrainedDType(const Source& source, const BufferId& id) {
  const Value name = Global(id.dtypes.substr(0, id.dtypes.find(',')));
  const std::optional<DType> dtype = DTypeOf(&name);
  if (!dtype || !IsCastable(*dtype)) {
    FailUnproved(source, fmt::format("weights of {} are not their masters rounded",
                                     Quoted(name.content().AsString())));
  }
  return *dtype;
}

void CheckAllRanksPresent(const Source& source, const Inventory& inventory) {
  const Parallelism& sizes = inventory.sizes;
  std::map<std::pair<bool, DType>, int64_t> counts;
  for (const auto& [pipeline, stages] : inventory.pipelines)
    ++counts[{pipeline.is_expert, pipeline.dtype}];
  for (const auto& [kind, count] : counts) {
    const int64_t expected = kind.first ? sizes.expert_tp * sizes.ep : sizes.tp;
    if (count == expected) continue;
    FailUnproved(source, fmt::format("there are buckets of {} in a stage, and the arguments say {}",
                                     Counted(count, "rank"), expected));
  }
}

class ShardLister {
 public:
  ShardLister(const Source& source, const Inventory& inventory, const Pipeline& pipeline,
              ModuleStyle style)
      : source_(source), inventory_(inventory), pipeline_(pipeline), style_(style) {}

  // Adds the shards of the tensor at index `weight`, as those of the parameter `name`.
  void Add(size_t weight, const std::string& name) {
    const TensorInfo& tensor = source_.tensors()[weight];
    const WeightKey key(name);
    if (!Belongs(tensor, key)) return;
    const Parallelism& sizes = inventory_.sizes;
    const int64_t tp = pipeline_.is_expert ? sizes.expert_tp : sizes.tp;
    const int64_t tp_rank = pipeline_.rank % tp;
    const TpCut cut = TpCutOf(key);
    const bool is_whole = cut == TpCut::kNone || cut == TpCut::kUnknown;
    const bool is_gated = IsGatedIn(source_, name, tensor.shape);
    for (const Dims& leading : LocalPositions(tensor, key)) {
      Shard shard{weight, RankBoxes(tensor.shape, leading, cut, is_gated, tp, tp_rank),
                  name != tensor.name || (is_whole && tp_rank > 0)};
      if (shard.boxes.empty()) FailShape(tensor);
      const int64_t layer = key.is_stacked() ? leading.front() : key.layer.value_or(0);
      const auto rank = RegistrationRank(key, layer, key.is_expert() ? leading.back() : 0, style_);
      if (rank) ranked_.emplace_back(*rank, std::move(shard));
    }
  }

  std::vector<Shard> Reversed() && {
    std::ranges::sort(ranked_, std::greater(), &std::pair<Dims, Shard>::first);
    std::vector<Shard> shards;
    shards.reserve(ranked_.size());
    for (auto& [rank, shard] : ranked_) shards.push_back(std::move(shard));
    return shards;
  }

 private:
  bool Belongs(const TensorInfo& tensor, const WeightKey& key) const {
    return RegistrationRank(key, 0, 0, style_) && IsCastable(tensor.dtype) &&
           tensor.size_bytes() > 0 &&
           (inventory_.has_one_dtype || tensor.dtype == pipeline_.dtype) &&
           pipeline_.is_expert == (key.is_expert() && inventory_.has_expert_optimizer);
  }

  std::vector<Dims> LocalPositions(const TensorInfo& tensor, const WeightKey& key) const {
    if (tensor.shape.size() <= key.leading_dims()) FailShape(tensor);
    Dims grid = tensor.shape;
    grid.resize(key.leading_dims());
    if (ElementCount(grid) > kMaxParameters) FailShape(tensor);
    if (!pipeline_.is_expert) return Positions(grid);
    if (grid.back() % inventory_.sizes.ep != 0) FailShape(tensor);
    grid.back() /= inventory_.sizes.ep;
    std::vector<Dims> positions = Positions(grid);
    for (Dims& position : positions)
      position.back() += pipeline_.rank / inventory_.sizes.expert_tp * grid.back();
    return positions;
  }

  [[noreturn]] void FailShape(const TensorInfo& tensor) const {
    FailUnproved(source_, fmt::format("{} is {}, which the ranks in the arguments cannot share",
                                      Quoted(tensor.name), FormatType(tensor)));
  }

  const Source& source_;
  const Inventory& inventory_;
  const Pipeline& pipeline_;
  ModuleStyle style_;
  std::vector<std::pair<Dims, Shard>> ranked_;
};

}  // namespace

Inventory TakeInventory(const Source& source) {
  if (!source.FindObject("args")) FailUnproved(source, "the object 'args' is not there");
  Inventory inventory;
  const Parallelism sizes = inventory.sizes =
      ParallelismOf(source.ReadObject("args"), source.path());
  const std::map<BufferId, StoredBuffer> buffers = ListBuffers(source);
  const int64_t last_chain = buffers.rbegin()->first.chain;
  inventory.has_expert_optimizer = last_chain > 0 && (sizes.ep > 1 || sizes.expert_tp != sizes.tp);
  std::set<DType> dtypes;
  for (const auto& [id, stored] : buffers) {
    Buffer buffer;
    for (const auto& [number, bucket] : stored) {
      buffer.is_coalesced = !number;
      buffer.buckets.push_back(inventory.buckets.size());
      inventory.buckets.push_back(bucket);
      CheckBucket(source, bucket, inventory.buckets.front());
    }
    const bool is_expert = inventory.has_expert_optimizer && id.chain == last_chain;
    const int64_t per_stage = is_expert ? sizes.expert_tp * sizes.ep : sizes.tp;
    const Pipeline pipeline{is_expert, TrainedDType(source, id), id.group % per_stage};
    inventory.pipelines[pipeline][id.group / per_stage].push_back(std::move(buffer));
    dtypes.insert(pipeline.dtype);
  }
  inventory.has_one_dtype = dtypes.size() == 1;
  CheckAllRanksPresent(source, inventory);
  return inventory;
}

std::vector<Shard> ExpectedShards(const Source& source, const Inventory& inventory,
                                  const Pipeline& pipeline, ModuleStyle style) {
  ShardLister lister(source, inventory, pipeline, style);
  for (size_t i = 0; i < source.tensors().size(); ++i) lister.Add(i, source.tensors()[i].name);
  // The last pipeline stage trains its own copy of a tied embedding.
  const std::optional<size_t> embedding = source.FindTensor(kWordEmbeddings);
  if (embedding && inventory.sizes.pp > 1 && !source.FindTensor(kOutputWeight))
    lister.Add(*embedding, std::string(kOutputWeight));
  return std::move(lister).Reversed();
}

void FailUnproved(const Source& source, const std::string& reason) {
  Fail(ErrorKind::kUnsupported,
       {{"To give up the optimizer's state instead", {Set(Option::kExclude, {"*optimizer*"})}}},
       "{}: the optimizer's buckets have no parameter names, and none can be proved: {}. Have "
       "Megatron save the optimizer with --dist-ckpt-optim-fully-reshardable.",
       source.path(), reason);
}

}  // namespace shardkeep::megatron
