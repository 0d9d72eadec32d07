// Plans a save: checks the ranks' descriptions, and decides which rank writes each piece.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <memory_resource>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "ckpt/model/catalog.h"
#include "ckpt/plan/box_lists.h"
#include "ckpt/plan/description.h"
#include "ckpt/plan/holdings.h"

namespace shardkeep {

// Says which rank writes what. Its size grows with the number of distinct cuts, and not with the
// number of ranks.
struct SavePlan {
  Catalog catalog;
  Runs file_ranks;  // The rank that writes each file, in ascending order.

  // Each table says, for each cell, how many ranks hold replicas to compare, or 1 if there is
  // nothing to compare.
  std::vector<Runs> replica_tables;
  std::vector<uint64_t> replica_table_of;  // The index of each tensor's table in `replica_tables`.
  bool keeps_copies = false;  // Whether some tensor with Replicas::kKeepAll has replicas.

  std::string Serialize() const;
  static SavePlan Parse(std::string_view bytes);
};

// Checks the descriptions of all ranks against each other, and gives each piece one writer. It does
// no I/O, and is deterministic. Tensors that every rank cuts alike are analysed once. Throws Error
// (kInvalidArgument) for a gap, an overlap, or ranks that disagree about a tensor.
class SavePlanner {
  struct Tensor;

 public:
  SavePlanner() = default;
  // NOLINTNEXTLINE(performance-noexcept-move-constructor): moving a deque allocates.
  SavePlanner(SavePlanner&&) = default;

  // Adds the tensors of `rank`. A rank may be added again, with other tensors.
  void Add(int rank, const RankDescription& description);

  // Declare, AddRole and AddRank do the work of Add in three steps, of which ranks can share the
  // first two. A schema is a list of tensors without their boxes. A role says which of a rank's
  // lists of boxes belongs to each tensor of a schema; the boxes themselves differ by rank.
  using Schema = std::vector<Tensor*>;
  Tensor* Declare(int rank, TensorInfo info, Replicas replicas);
  size_t AddRole(const Schema& schema, std::span<const uint32_t> lists);
  void AddRank(int rank, size_t role, BoxLists boxes);

  // Returns the plan. ChooseOwners picks the writers of replicas so as to balance the bytes, except
  // that the lowest holder writes those with Replicas::kTakeFirst. The tensors move into the
  // plan.
  SavePlan Finish() &&;

 private:
  // One link in a tensor's chain of offers, which says that the ranks of `role` hold their boxes
  // numbered `list`. Tensors with the same chain are cut alike.
  struct Offer {
    size_t previous = 0;
    size_t role = 0;
    uint32_t list = 0;
  };

  struct Member {
    int rank = 0;
    BoxLists boxes;
  };

  struct Tensor {
    TensorInfo info;
    Replicas replicas = Replicas::kCompare;
    int first_rank = 0;
    size_t last_offer = 0;
    // Finish sets these two: the tensor that holds the bytes, and this one's place in the requests
    // to ChooseOwners.
    Tensor* target = nullptr;
    std::optional<size_t> request;
  };

  // Returns the tensor `name`, or null if none has been declared.
  Tensor* Find(std::string_view name);
  Tensor& TargetOf(Tensor& alias);
  Holdings HoldingsOf(const Tensor& tensor) const;

  // The tensors lie in large blocks. Small ones would alternate with the names, which outlive them,
  // and leave holes that nothing later could use. A planner that is moved from keeps its share.
  const std::shared_ptr<std::pmr::memory_resource> blocks_ =
      std::make_shared<std::pmr::monotonic_buffer_resource>();
  std::pmr::deque<Tensor> tensors_{blocks_.get()};
  // These two point into `tensors_`. Names mostly come in ascending order, and are then known to be
  // new. So the index is brought up to date only when it is needed.
  std::string_view greatest_name_;
  std::unordered_map<std::string_view, Tensor*> by_name_;
  std::vector<Offer> offers_ = {Offer{}};  // The first entry is the empty chain.
  std::vector<std::vector<Member>> roles_;
  int rank_count_ = 0;
};

}  // namespace shardkeep
