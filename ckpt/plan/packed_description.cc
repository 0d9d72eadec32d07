#include "ckpt/plan/packed_description.h"

#include <algorithm>
#include <deque>
#include <map>
#include <utility>

#include "ckpt/base/archive.h"
#include "ckpt/model/copy_table.h"
#include "ckpt/model/per_rank.h"
#include "ckpt/model/serialization.h"

namespace shardkeep {
namespace {

// A schema is written from the state, and read into the planner, with no list in between.
struct SchemaWriter {
  std::vector<std::pair<const TensorInfo*, Replicas>> entries;

  void save(OutputArchive& archive) const {
    archive(uint64_t{entries.size()});
    for (const auto& [info, replicas] : entries) {
      archive(info->name, info->dtype, info->shape, info->attributes, info->alias_of, replicas);
    }
  }
};

struct SchemaReader {
  SavePlanner& planner;
  int rank = 0;
  SavePlanner::Schema schema;

  void load(InputArchive& archive) {
    uint64_t count = 0;
    archive(count);
    for (; count > 0; --count) {
      TensorInfo info;
      Replicas replicas = Replicas::kCompare;
      archive(info.name, info.dtype, info.shape, info.attributes, info.alias_of, replicas);
      schema.push_back(planner.Declare(rank, std::move(info), replicas));
    }
  }
};

// Returns whether the name of `info` is of a kind that only one rank has.
bool IsOfOneRank(const TensorInfo& info) {
  if (info.name.find('@') == std::string::npos) return false;
  return WithoutRank(info.name) != info.name || (IsFurtherCopyName(info.name) && !info.alias_of);
}

}  // namespace

PackedDescription Pack(const BoxPacker& boxes, const RankDescription& per_rank) {
  return {.pattern = Encode(boxes.pattern()),
          .boxes = Encode(boxes.lists(), per_rank.entries().empty() ? "" : per_rank.Serialize())};
}

PackedDescription Pack(const StateDict& state, int rank, int rank_count) {
  SchemaWriter schema;
  size_t room = 0;
  RankDescription per_rank;
  BoxPacker packer;
  std::vector<Box> boxes;  // Each tensor's boxes are assigned here, which reuses their memory.
  const auto add = [&](const TensorInfo& info, Replicas replicas) {
    if (IsOfOneRank(info)) return per_rank.Add(info, boxes, replicas);
    schema.entries.emplace_back(&info, replicas);
    room += RoomFor(info);
    packer.Add(boxes);
  };
  for (const auto& [name, tensor] : state.tensors()) {
    boxes.resize(tensor.pieces.size());
    for (size_t i = 0; i < boxes.size(); ++i) boxes[i] = tensor.pieces[i].box;
    std::ranges::sort(boxes);
    if (tensor.per_rank) {
      TensorInfo info = tensor.info;
      info.name = PerRankName(name, rank, rank_count);
      CheckName(info.name);
      per_rank.Add(std::move(info), boxes, tensor.replicas);
    } else {
      add(tensor.info, tensor.replicas);
    }
  }
  boxes.clear();
  std::deque<TensorInfo> aliases;
  for (const auto& [name, target] : state.aliases()) {
    add(aliases.emplace_back(TensorInfo{.name = name, .alias_of = target}), Replicas::kCompare);
  }
  PackedDescription packed = Pack(packer, per_rank);
  packed.schema = EncodeWithRoom(room, schema);
  return packed;
}

SavePlan PlanJob(PackedJob job) {
  SavePlanner planner;
  std::vector<SavePlanner::Schema> schemas;
  for (size_t i = 0; i < job.schemas.messages.size(); ++i) {
    SchemaReader reader{planner, job.schemas.senders[i]};
    Decode(std::exchange(job.schemas.messages[i], {}), reader);
    schemas.push_back(std::move(reader.schema));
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
  return std::move(planner).Finish();
}

}  // namespace shardkeep
