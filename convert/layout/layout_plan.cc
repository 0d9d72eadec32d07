#include "convert/layout/layout_plan.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "ckpt/model/sharding.h"

namespace shardkeep {
namespace {

Sharding StageShard(const TensorInfo& tensor, const Placement& placement, const Layout& layout,
                    int64_t stage) {
  Sharding whole = Whole(tensor.name, tensor.shape);
  if (!placement.stacks_layers || layout.pp == 1) return whole;
  std::vector<Sharding> runs;
  for (int64_t run = stage; run < layout.pp * layout.vpp; run += layout.pp) {
    const Range layers = LayersOfChunk(tensor.shape[0], layout.pp * layout.vpp, run);
    runs.push_back(Narrow(whole, 0, layers.begin, layers.end));
  }
  return Fused(0, runs);
}

// Returns the shard of `tensor` that a model-parallel rank holds before dp cuts it further, or
// nothing if another rank stores that shard.
std::optional<Sharding> ModelShard(const TensorInfo& tensor, const Placement& placement,
                                   const Layout& layout, int64_t stage, int64_t tp_rank,
                                   int64_t ep_rank) {
  const int64_t sharers = layout.tp / placement.tp_chunks;
  if (tp_rank % sharers != 0 || (!placement.expert_dim && ep_rank != placement.expert_rank)) {
    return std::nullopt;
  }
  Sharding shard = StageShard(tensor, placement, layout, stage);
  if (placement.expert_dim) shard = EvenSplit(shard, *placement.expert_dim, layout.ep, ep_rank);
  if (placement.tp_chunks == 1) return shard;
  std::vector<Sharding> parts;
  parts.reserve(placement.tp_parts);
  for (int64_t part = 0; part < placement.tp_parts; ++part) {
    parts.push_back(EvenSplit(EvenSplit(shard, placement.tp_dim, placement.tp_parts, part),
                              placement.tp_dim, placement.tp_chunks, tp_rank / sharers));
  }
  return Fused(placement.tp_dim, parts);
}

// Returns the boxes of `shard` that data-parallel rank `index` of `count` holds. Rows are divided
// as by torch.chunk, with the chunk's size rounded up to whole bytes.
std::vector<Box> DataParallelBoxes(const TensorInfo& tensor, const Sharding& shard, int64_t count,
                                   int64_t index) {
  if (shard.size() == 0) return {};
  if (shard.local_shape.empty()) return index == 0 ? std::vector{Box{}} : std::vector<Box>();
  const int64_t rows = shard.local_shape[0];
  const int64_t pack = ElementsPerPack(tensor.dtype);
  const int64_t step = RoundUp(CeilDiv(rows, count), pack / std::gcd(pack, shard.size() / rows));
  if (step * index >= rows) return {};
  const Sharding chunk = Narrow(shard, 0, step * index, std::min(rows, step * (index + 1)));
  std::vector<Box> boxes;
  for (const Sharding::Part& part : chunk.tensors[0].parts) {
    CheckBox(tensor, part.box);
    boxes.push_back(part.box);
  }
  return boxes;
}

void PlanStage(const Source& source, const Layout& layout, std::span<const Placement> placements,
               int64_t stage, SavePlanner& planner) {
  for (int64_t model_rank = 0; model_rank < layout.tp * layout.ep; ++model_rank) {
    std::vector<std::pair<const TensorInfo*, Sharding>> shards;
    for (size_t i = 0; i < placements.size(); ++i) {
      const TensorInfo& tensor = source.tensors()[i];
      if (tensor.alias_of || (!placements[i].stacks_layers && placements[i].stage != stage))
        continue;
      auto shard = ModelShard(tensor, placements[i], layout, stage, model_rank % layout.tp,
                              model_rank / layout.tp);
      if (shard) shards.emplace_back(&tensor, std::move(*shard));
    }
    for (int64_t dp_rank = 0; dp_rank < layout.dp; ++dp_rank) {
      RankDescription description;
      for (const auto& [tensor, shard] : shards) {
        std::vector<Box> boxes = DataParallelBoxes(*tensor, shard, layout.dp, dp_rank);
        if (!boxes.empty()) description.Add(*tensor, std::move(boxes));
      }
      const int64_t rank = model_rank + layout.tp * layout.ep * (dp_rank + layout.dp * stage);
      planner.Add(static_cast<int>(rank), description);
    }
  }
}

// Returns a planner that knows every name of `source`. Aliases and empty tensors have no pieces, so
// the planner would not learn of them otherwise.
SavePlanner PlannerWithNames(const Source& source) {
  RankDescription names;
  for (const TensorInfo& tensor : source.tensors()) names.Add(tensor, {});
  SavePlanner planner;
  planner.Add(0, names);
  return planner;
}

}  // namespace

SavePlan PlanLayout(const Source& source, const Layout& layout,
                    std::span<const Placement> placements) {
  SavePlanner planner = PlannerWithNames(source);
  for (int64_t stage = 0; stage < layout.pp; ++stage)
    PlanStage(source, layout, placements, stage, planner);
  return std::move(planner).Finish();
}

SavePlan PlanWholeTensors(const Source& source, int file_count) {
  // Every rank offers every tensor as a replica, so the planner balances them over the ranks.
  RankDescription all;
  for (const TensorInfo& tensor : source.tensors()) {
    const bool has_bytes = !tensor.alias_of && tensor.size_bytes() > 0;
    all.Add(tensor, has_bytes ? std::vector{WholeBox(tensor.shape)} : std::vector<Box>());
  }
  SavePlanner planner;
  for (int rank = 0; rank < file_count; ++rank) planner.Add(rank, all);
  return std::move(planner).Finish();
}

}  // namespace shardkeep
