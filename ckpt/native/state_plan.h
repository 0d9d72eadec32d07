// One rank's share of the plan for saving a StateDict.
#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ckpt/device/snapshot.h"
#include "ckpt/dist/group.h"
#include "ckpt/model/state_dict.h"
#include "ckpt/native/replica_check.h"
#include "ckpt/native/shard_writer.h"
#include "ckpt/plan/save_plan.h"

namespace shardkeep {

// Returns all pieces of `state`, in the order of its tensors. If `visit` is set, it gets each
// tensor, with the place of its first piece in the result.
std::vector<TypedPiece> PiecesOf(
    const StateDict& state,
    const std::function<void(const StateDict::Tensor&, size_t first)>& visit = {});

// Says which pieces one rank writes, and which it compares. It depends on the ranks' descriptions
// of their tensors, and not on memory or objects, so it can be reused while those descriptions stay
// the same.
class StatePlan {
 public:
  struct Held {
    Replica replica;
    size_t piece = 0;  // The piece's index in the result of PiecesOf.
  };

  // Leaves `plan` as it is if it fits the state on every rank, which costs one small all-reduce.
  // Otherwise it plans anew, and throws as SavePlanner does. If a rank gives a `failure` instead of
  // a usable state, all ranks throw that. All ranks must call this together.
  static void Update(std::unique_ptr<StatePlan>& plan, const StateDict& state, const Group& group,
                     const std::exception_ptr& failure = nullptr);

  // Extracts the share of `rank` from `plan`.
  StatePlan(SavePlan plan, const StateDict& state, int rank, int rank_count);
  StatePlan(const StatePlan&) = delete;
  StatePlan& operator=(const StatePlan&) = delete;

  const Catalog& catalog() const { return plan_.catalog; }
  int64_t file_count() const { return plan_.file_ranks.size(); }

  // Returns whether any rank has replicas that are all to be kept if they differ.
  bool keeps_copies() const { return plan_.keeps_copies; }

  // Returns whether all ranks compare their replicas by fingerprints and not by DigestTerms. They
  // do if, at the last Update, any rank had a device that cannot compute DigestTerms.
  bool compares_fingerprints() const { return compares_fingerprints_; }

  // Returns this rank's contribution to CopyTable::layout.
  const std::vector<uint64_t>& layout_terms() const { return layout_terms_; }

  const TensorInfo& TensorOf(const Held& held) const {
    return catalog().tensors[held.replica.piece.tensor];
  }

  // `stored` returns the pieces that this rank writes, in the order of its shard. `compared`
  // returns those that it only compares.
  const std::vector<Held>& stored() const { return stored_; }
  const std::vector<Held>& compared() const { return compared_; }

  // Returns those of `pieces`, the result of PiecesOf, that this rank writes.
  std::vector<TypedPiece> SelectStored(std::span<const TypedPiece> pieces) const;

  // Returns this rank's shard, or none if it stores nothing. The first call lays out the skeleton.
  // The result borrows from the plan.
  std::vector<ShardContents> Shards();

 private:
  bool Fits(const StateDict& state) const;

  SavePlan plan_;
  // These two are those of the last state that the plan fitted. Only its descriptions are used,
  // never its memory.
  std::shared_ptr<const std::map<std::string, StateDict::Tensor>> tensors_;
  std::map<std::string, std::string> aliases_;
  BoxPool boxes_;
  std::vector<Held> stored_;
  std::vector<Held> compared_;
  std::vector<uint64_t> layout_terms_;
  ShardContents shard_;
  bool compares_fingerprints_ = false;
};

}  // namespace shardkeep
