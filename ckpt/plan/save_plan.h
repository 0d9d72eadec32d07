#pragma once

#include <cstdint>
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

// Which rank writes what. Its size grows with the number of distinct cuts, not of ranks.
struct SavePlan {
  Catalog catalog;
  Runs file_ranks;  // The rank that writes each file, ascending.

  // Per cell, how many ranks hold replicas to compare; 1 if there is nothing to compare.
  std::vector<Runs> replica_tables;
  std::vector<uint64_t> replica_table_of;  // Per tensor.
  bool keeps_copies = false;               // True if a tensor with Replicas::kKeepAll has replicas.

  std::string Serialize() const;
  static SavePlan Parse(std::string_view bytes);
};

// Checks the descriptions of all ranks against each other, and gives each piece one writer. Pure
// and deterministic. Tensors that every rank cuts alike are analysed once. Throws Error
// (kInvalidArgument) for a gap, an overlap, or ranks that disagree about a tensor.
class SavePlanner {
  struct Tensor;

 public:
  SavePlanner() = default;
  SavePlanner(SavePlanner&&) = default;

  // A rank may be added again, with other tensors.
  void Add(int rank, const RankDescription& description);

  // The same in three steps, of which ranks can share the first two. A role says which of a rank's
  // lists of boxes belongs to each tensor of a schema; the boxes themselves differ by rank.
  using Schema = std::vector<Tensor*>;
  Schema Declare(int rank, const RankDescription& names);
  size_t AddRole(const Schema& schema, std::span<const uint32_t> lists);
  void AddRank(int rank, size_t role, BoxLists boxes);

  // Replicas go to the ranks with the fewest bytes to write.
  SavePlan Finish() const;

 private:
  // A link in a chain of offers. Tensors with the same chain are cut alike.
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
  };

  Tensor& DeclareOne(int rank, const RankDescription::Entry& entry);
  const Tensor& TargetOf(const Tensor& alias) const;
  Holdings HoldingsOf(const Tensor& tensor) const;

  std::unordered_map<std::string, Tensor> tensors_;
  std::vector<Offer> offers_ = {Offer{}};  // The first is the empty chain.
  std::vector<std::vector<Member>> roles_;
  int rank_count_ = 0;
};

}  // namespace shardkeep
