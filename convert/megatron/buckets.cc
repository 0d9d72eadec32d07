#include "convert/megatron/buckets.h"

#include <algorithm>
#include <map>
#include <utility>

#include <fmt/core.h>

#include "ckpt/base/text.h"
#include "ckpt/memory/run_map.h"
#include "ckpt/model/tiling.h"
#include "convert/megatron/arguments.h"
#include "convert/megatron/bucket_layout.h"
#include "convert/megatron/flat_parts.h"
#include "convert/megatron/masters.h"
#include "convert/megatron/megatron.h"
#include "convert/megatron/optimizer_keys.h"
#include "convert/pickle/python.h"

namespace shardkeep {
namespace megatron {
namespace {

// Compares every master weight with the model's as it is read. A pass of its own would read the
// masters twice.
class ProvingSource final : public Source {
 public:
  struct Weight {
    size_t tensor = 0;
    DType trained = DType::kBF16;
  };

  ProvingSource(SourcePtr base, std::map<size_t, Weight> weights)
      : Source(base->contents()), base_(std::move(base)), weights_(std::move(weights)) {}

  std::vector<PiecePlace> PlacesOf(size_t tensor) const override { return base_->PlacesOf(tensor); }
  bool IsTransposed(size_t tensor) const override { return base_->IsTransposed(tensor); }

 private:
  void DoRead(std::span<const TensorRead> reads, const ReadOptions& options) const override {
    base_->Read(reads, options);
    for (const TensorRead& read : reads) {
      const auto weight = weights_.find(read.tensor);
      if (weight != weights_.end()) Prove(read, weight->second);
    }
  }

  void DoReadObject(size_t object, int64_t offset, MutableByteSpan out) const override {
    base_->ReadObjectBytes(object, offset, out);
  }

  void Prove(const TensorRead& read, const Weight& weight) const {
    const DType dtype = tensors()[read.tensor].dtype;
    const TensorInfo& model = tensors()[weight.tensor];
    const Tiling tiles(read.piece.box, dtype, 512 * kKiB);
    std::string masters;
    std::string weights;
    for (int64_t i = 0; i < tiles.size(); ++i) {
      const Box tile = tiles[i];
      masters.resize(ByteCount(dtype, ElementCount(tile.shape)));
      weights.resize(ByteCount(model.dtype, ElementCount(tile.shape)));
      CopyPiece(dtype, SubPiece(read.piece, dtype, tile), DensePiece(tile, masters.data()));
      const TensorRead weight_read{weight.tensor, DensePiece(tile, weights.data())};
      base_->Read({&weight_read, 1});
      if (RoundTo({dtype, masters}, weight.trained, {model.dtype, weights})) continue;
      FailUnproved(*this, fmt::format("{}{} does not match the master weights", Quoted(model.name),
                                      FormatBox(tile)));
    }
  }

  SourcePtr base_;
  std::map<size_t, Weight> weights_;  // By the tensor of their masters.
};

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

// With buckets each rank stores its own copy of the fields that all share, such as the step.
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

  std::map<size_t, ProvingSource::Weight> weights;
  for (const auto& [weight, trained] : layout.dtypes) {
    const std::string& name = source->tensors()[weight].name;
    const std::string masters = StateKey{std::string(kMaster), name}.Name();
    weights[named->TensorIndex(masters)] = {named->TensorIndex(name), trained};
  }
  return std::make_shared<ProvingSource>(std::move(named), std::move(weights));
}

}  // namespace shardkeep
