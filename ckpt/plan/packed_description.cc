#include "ckpt/plan/packed_description.h"

#include <map>
#include <utility>

#include "ckpt/base/archive.h"
#include "ckpt/model/copy_table.h"
#include "ckpt/model/per_rank.h"

namespace shardkeep {

PackedDescription Pack(const BoxPacker& boxes, const RankDescription& per_rank) {
  return {.pattern = Encode(boxes.pattern()),
          .boxes = Encode(boxes.lists(), per_rank.entries().empty() ? "" : per_rank.Serialize())};
}

PackedDescription Pack(const StateDict& state, int rank, int rank_count) {
  RankDescription schema;
  RankDescription per_rank;
  BoxPacker packer;
  const RankDescription all = Describe(state, rank, rank_count);
  for (const auto& [info, replicas, box_list] : all.entries()) {
    const std::vector<Box>& boxes = all.box_lists()[box_list];
    if (WithoutRank(info.name) != info.name || (IsFurtherCopyName(info.name) && !info.alias_of)) {
      per_rank.Add(info, boxes, replicas);
    } else {
      schema.Add(info, {}, replicas);
      packer.Add(boxes);
    }
  }
  PackedDescription packed = Pack(packer, per_rank);
  packed.schema = schema.Serialize();
  return packed;
}

SavePlan PlanJob(PackedJob job) {
  SavePlanner planner;
  std::vector<SavePlanner::Schema> schemas;
  for (size_t i = 0; i < job.schemas.messages.size(); ++i) {
    const RankDescription names =
        RankDescription::Parse(std::exchange(job.schemas.messages[i], {}));
    schemas.push_back(planner.Declare(job.schemas.senders[i], names));
  }
  std::map<std::pair<size_t, size_t>, size_t> roles;
  for (int rank = 0; rank < std::ssize(job.boxes); ++rank) {
    const size_t schema = job.schemas.of_rank[rank];
    const size_t pattern = job.patterns.of_rank[rank];
    const auto [role, is_new] = roles.try_emplace({schema, pattern});
    if (is_new) {
      std::vector<uint32_t> lists;
      Decode(job.patterns.messages[pattern], lists);
      role->second = planner.AddRole(schemas[schema], lists);
    }
    BoxLists boxes;
    std::string per_rank;
    Decode(std::exchange(job.boxes[rank], {}), boxes, per_rank);
    planner.AddRank(rank, role->second, std::move(boxes));
    if (!per_rank.empty()) planner.Add(rank, RankDescription::Parse(per_rank));
  }
  return planner.Finish();
}

}  // namespace shardkeep
