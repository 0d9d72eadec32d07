#include "convert/model/megatron/buckets.h"

#include <algorithm>
#include <map>
#include <utility>

#include <fmt/core.h>

#include "ckpt/base/text.h"
#include "convert/containers/pickle/python.h"
#include "convert/model/megatron/arguments.h"
#include "convert/model/megatron/bucket_layout.h"
#include "convert/model/megatron/flat_parts.h"
#include "convert/model/megatron/masters.h"
#include "convert/model/megatron/optimizer_keys.h"
#include "convert/model/megatron/state.h"

namespace shardkeep {
namespace megatron {
namespace {

void AddStates(Derivation& derivation, const BucketLayout& layout) {
  const Source& source = *derivation.base;
  for (const auto& [state, first] : layout.buckets.front()) {
    std::map<size_t, std::vector<FlatPart>> parts;
    for (const PlacedBox& placed : layout.boxes) {
      parts[placed.weight].push_back(
          {placed.box, layout.buckets[placed.bucket].at(state), {placed.offset}});
    }
    const DType dtype = source.tensors()[first].dtype;
    for (auto& [weight, its_parts] : parts) {
      const TensorInfo& tensor = source.tensors()[weight];
      derivation.Add(StateKey{state, tensor.name}.Name(), dtype, tensor.shape,
                     FlatPartsMapping(dtype, std::move(its_parts)));
    }
  }
}

// Returns, for each optimizer of the chain, the fields that all ranks share, such as the step. In a
// checkpoint with buckets each rank stores its own copy of them, and the first rank's is taken.
Value::Items SharedFields(const Source& source) {
  Value::Items optimizers = SplitChain(ObjectOrNone(source, "optimizer"));
  if (optimizers.empty()) optimizers.emplace_back();
  for (size_t i = 0; i < optimizers.size(); ++i) {
    const auto chain = optimizers.size() > 1 ? std::optional<int64_t>(i) : std::nullopt;
    for (const std::string field : {"optimizer", "grad_scaler"}) {
      const Value stored =
          ObjectOrNone(source, GroupKey{chain, 0, ShardedObjectName(field, {0}, {1})}.Name());
      if (IsSequence(stored) && stored.items().size() == 1)
        optimizers[i] = WithField(optimizers[i], field, stored.items()[0]);
    }
  }
  return optimizers;
}

}  // namespace

void DeclareFullyReshardable(Derivation& derivation, Value::Items optimizers) {
  const std::string type(kFullyReshardable);
  for (Value& fields : optimizers)
    fields = WithField(WithoutField(fields, "param_state"), std::string(kShardingTypeField), type);
  derivation.SetValue("optimizer", JoinChain(optimizers));

  Value metadata = ObjectOrNone(*derivation.base, "content_metadata");
  metadata = WithField(metadata, "distrib_optim_sharding_type", type);
  metadata = WithField(metadata, "chained_optim_avoid_prefix", true);
  derivation.SetValue("content_metadata", metadata);

  const Value args =
      WithField(ObjectOrNone(*derivation.base, "args"), "use_distributed_optimizer", true);
  derivation.SetValue("args", WithField(args, "dist_ckpt_optim_fully_reshardable", true));
}

}  // namespace megatron

bool IsOptimizerBucket(const TensorInfo& tensor) {
  const auto group = megatron::GroupKey::Parse(tensor.name);
  return group && megatron::BucketKey::Parse(group->rest);
}

SourcePtr NameOptimizerBuckets(SourcePtr source, const Context& /*context*/) {
  using namespace megatron;
  if (std::ranges::none_of(source->tensors(), IsOptimizerBucket)) return source;
  const BucketLayout layout = FindBucketLayout(*source);
  Derivation derivation(source);
  std::erase_if(derivation.tensors,
                [](const auto& tensor) { return IsOptimizerBucket(tensor.info); });
  std::erase_if(derivation.objects,
                [](const auto& object) { return GroupKey::Parse(object.info.name).has_value(); });
  AddStates(derivation, layout);
  DeclareFullyReshardable(derivation, SharedFields(*source));
  SourcePtr named = std::move(derivation).Finish();

  std::map<size_t, size_t> weights;
  std::map<size_t, DType> trained;
  for (const auto& [weight, dtype] : layout.dtypes) {
    const std::string& name = source->tensors()[weight].name;
    const size_t masters = named->TensorIndex(StateKey{std::string(kMaster), name}.Name());
    weights[masters] = named->TensorIndex(name);
    trained[masters] = dtype;
  }
  return WithMastersCompared(
      std::move(named), std::move(weights), [trained](const Source& from, const MasterTile& tile) {
        if (RoundTo(tile.masters, trained.at(tile.master), tile.weights)) return;
        FailUnproved(from,
                     fmt::format("{}{} does not match the master weights",
                                 Quoted(from.tensors()[tile.weight].name), FormatBox(tile.box)));
      });
}

}  // namespace shardkeep
