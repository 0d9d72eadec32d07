#include "ckpt/plan/description.h"

#include <algorithm>
#include <utility>

#include <cereal/types/optional.hpp>

#include "ckpt/model/serialization.h"

namespace shardkeep {

template <typename Archive>
void serialize(Archive& archive, RankDescription::Entry& entry) {
  archive(entry.info.name, entry.info.dtype, entry.info.shape, entry.info.attributes,
          entry.info.alias_of, entry.replicas, entry.box_list);
}

void RankDescription::Add(TensorInfo info, std::vector<Box> boxes, Replicas replicas) {
  std::ranges::sort(boxes);
  const auto [known, is_new] = list_numbers_.try_emplace(boxes, box_lists_.size());
  if (is_new) box_lists_.push_back(std::move(boxes));
  entries_.push_back({std::move(info), replicas, known->second});
}

std::string RankDescription::Serialize() const { return Encode(entries_, box_lists_); }

RankDescription RankDescription::Parse(std::string_view bytes) {
  RankDescription description;
  Decode(bytes, description.entries_, description.box_lists_);
  return description;
}

std::string StoredName(const std::string& name, bool per_rank, int rank, int rank_count) {
  return per_rank ? PerRankName(name, rank, rank_count) : name;
}

}  // namespace shardkeep
