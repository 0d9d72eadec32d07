#include "ckpt/native/state_plan.h"

#include <algorithm>
#include <utility>

#include "ckpt/dist/distinct.h"
#include "ckpt/plan/packed_description.h"

namespace shardkeep {
namespace {

// Returns a new plan for the states of all ranks.
std::unique_ptr<StatePlan> PlanTogether(const StateDict& state, const Group& group) {
  PackedDescription mine;
  PackedJob job;
  job.boxes = group.Collect([&] {
    mine = Pack(state, group.rank(), group.size());
    return std::move(mine.boxes);
  });
  job.schemas = GatherDistinct(std::move(mine.schema), group);
  job.patterns = GatherDistinct(std::move(mine.pattern), group);
  SavePlan whole;
  std::string encoded = group.OnRoot([&] {
    whole = PlanJob(std::move(job));
    return group.size() > 1 ? whole.Serialize() : "";
  });
  // The plan can be large. Within a step, a rank that runs out of memory does not leave the others
  // waiting.
  std::unique_ptr<StatePlan> plan;
  group.OnAll([&] {
    if (group.rank() != 0) whole = SavePlan::Parse(encoded);
    std::string().swap(encoded);
    plan = std::make_unique<StatePlan>(std::move(whole), state, group.rank(), group.size());
  });
  return plan;
}

bool AreDescribedAlike(const StateDict::Tensor& a, const StateDict::Tensor& b) {
  return a.info.name == b.info.name && a.info.dtype == b.info.dtype &&
         a.info.shape == b.info.shape && a.info.attributes == b.info.attributes &&
         a.replicas == b.replicas && a.per_rank == b.per_rank &&
         std::ranges::equal(a.pieces, b.pieces, {}, &Piece::box, &Piece::box);
}

}  // namespace

std::vector<TypedPiece> PiecesOf(
    const StateDict& state,
    const std::function<void(const StateDict::Tensor&, size_t first)>& visit) {
  std::vector<TypedPiece> pieces;
  DeviceMemory* const device = state.device().get();
  pieces.reserve(state.tensors().size());
  for (const auto& [name, tensor] : state.tensors()) {
    if (visit) visit(tensor, pieces.size());
    for (size_t i = 0; i < tensor.pieces.size(); ++i) {
      pieces.push_back({tensor.info.dtype, &tensor.pieces[i], tensor.is_snapshot,
                        device != nullptr && tensor.is_on_device[i] ? device : nullptr});
    }
  }
  return pieces;
}

void StatePlan::Update(std::unique_ptr<StatePlan>& plan, const StateDict& state, const Group& group,
                       const std::exception_ptr& failure) {
  constexpr uint64_t kIsStale = 1;
  constexpr uint64_t kLacksDigestTerms = 2;
  uint64_t flags = !failure && plan && plan->Fits(state) ? 0 : kIsStale;
  if (state.device() && !state.device()->has_digest_terms()) flags |= kLacksDigestTerms;
  group.AllReduce({&flags, 1}, Reduction::kOr);
  if ((flags & kIsStale) != 0) {
    group.OnAll([&] {
      if (failure) std::rethrow_exception(failure);
    });
    plan.reset();
    plan = PlanTogether(state, group);
  }
  // Sharing the latest tensors frees the earlier ones, and makes the next comparison quick.
  plan->tensors_ = state.shared_tensors();
  plan->compares_fingerprints_ = (flags & kLacksDigestTerms) != 0;
}

StatePlan::StatePlan(SavePlan plan, const StateDict& state, int rank, int rank_count)
    : plan_(std::move(plan)),
      tensors_(state.shared_tensors()),
      aliases_(state.aliases()),
      layout_terms_(catalog().tensors.size()) {
  shard_.file = plan_.file_ranks.Floor(rank);
  if (shard_.file >= 0 && plan_.file_ranks[shard_.file] != rank) shard_.file = kNoFile;
  stored_.reserve(state.tensors().size());
  size_t place = 0;
  size_t next = 0;  // Both lists are sorted, so a tensor mostly follows the last in the catalog.
  for (const auto& [name, tensor] : state.tensors()) {
    const bool follows =
        !tensor.per_rank && next < catalog().tensors.size() && catalog().tensors[next].name == name;
    const size_t number =
        follows ? next : catalog().IndexOf(StoredName(name, tensor.per_rank, rank, rank_count));
    next = number + 1;
    const Runs& holder_counts = plan_.replica_tables[plan_.replica_table_of[number]];
    const bool may_differ = tensor.replicas == Replicas::kKeepAll;
    for (const Piece& piece : tensor.pieces) {
      layout_terms_[number] += LayoutTerm(rank, piece.box, tensor.info.shape);
      catalog().tensors[number].cut->ForEachPiece(piece.box, [&](int64_t cell, const Box&) {
        const bool is_stored = (*catalog().owners[number])[cell] == shard_.file;
        if (!is_stored && holder_counts[cell] == 1) return;
        const StoredPiece own{number, boxes_.Keep(piece.box)};
        (is_stored ? stored_ : compared_)
            .push_back({{own, holder_counts[cell], is_stored, may_differ}, place});
      });
      ++place;
    }
  }
  std::ranges::sort(stored_, [](auto& a, auto& b) { return a.replica.piece < b.replica.piece; });
  shard_.pieces.reserve(stored_.size());
  for (const Held& held : stored_) shard_.pieces.push_back(held.replica.piece);
}

bool StatePlan::Fits(const StateDict& state) const {
  if (state.aliases() != aliases_) return false;
  if (state.shared_tensors() == tensors_) return true;
  return tensors_ && std::ranges::equal(state.tensors(), *tensors_, [](auto& a, auto& b) {
           return AreDescribedAlike(a.second, b.second);
         });
}

std::vector<TypedPiece> StatePlan::SelectStored(std::span<const TypedPiece> pieces) const {
  std::vector<TypedPiece> selected;
  selected.reserve(stored_.size());
  for (const Held& held : stored_) selected.push_back(pieces[held.piece]);
  return selected;
}

std::vector<ShardContents> StatePlan::Shards() {
  if (stored_.empty()) return {};
  if (!shard_.skeleton) shard_.skeleton = BuildSkeleton(catalog(), shard_.pieces);
  return {shard_};
}

}  // namespace shardkeep
