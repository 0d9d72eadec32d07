// Sends the ranks' descriptions to rank 0 compactly. Names are most of a description, and ranks
// have them in common, so they travel apart from what differs. Rank 0's work then grows with the
// sum of ranks and tensors, and not with their product.
#pragma once

#include <string>
#include <vector>

#include "ckpt/dist/distinct.h"
#include "ckpt/model/state_dict.h"
#include "ckpt/plan/box_lists.h"
#include "ckpt/plan/save_plan.h"

namespace shardkeep {

struct PackedDescription {
  std::string schema;   // The names, types and options. The ranks of a pipeline stage share them.
  std::string pattern;  // Which tensors have the same boxes on this rank. Most ranks share it.
  std::string boxes;    // The boxes, and the tensors that only this rank names.
};

PackedDescription Pack(const StateDict& state, int rank, int rank_count);

// Packs only `pattern` and `boxes`, given the boxes of a schema's entries and the tensors that only
// this rank names.
PackedDescription Pack(const BoxPacker& boxes, const RankDescription& per_rank);

// What rank 0 gathers.
struct PackedJob {
  Distinct schemas;
  Distinct patterns;
  std::vector<std::string> boxes;
};

// Plans a save from the descriptions of all ranks. It throws as SavePlanner does.
SavePlan PlanJob(PackedJob job);

}  // namespace shardkeep
