#include "ckpt/plan/object_plan.h"

#include <map>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"

namespace shardkeep {

ObjectPlan PlanObjects(std::span<const RankObjects> ranks, int64_t file_count) {
  // Every rank of every load receives the whole manifest.
  constexpr int64_t kLargestInManifest = 64 * kKiB;
  constexpr int64_t kTotalInManifest = 4 * kMiB;

  std::map<std::string, PlacedObject> placed;
  std::vector<int64_t> file_of;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    file_of.push_back(ranks[rank].file);
    for (const ObjectOffer& offer : ranks[rank].offers) {
      const PlacedObject& first =
          placed.try_emplace(offer.name, PlacedObject{offer, rank}).first->second;
      if (first.object != offer && !(first.object.may_differ && offer.may_differ)) {
        Fail(ErrorKind::kInvalidArgument,
             "object {} differs between rank {} and rank {}. Make them agree, declare it per rank, "
             "or ask to take the first.",
             Quoted(offer.name), first.rank, rank);
      }
    }
  }

  ObjectPlan plan{{}, file_count};
  int64_t room = kTotalInManifest;
  for (auto& [name, entry] : placed) {
    const int64_t size = entry.object.size_bytes;
    if (size == 0 || (!entry.object.per_rank && size <= kLargestInManifest && size <= room)) {
      room -= size;
    } else {
      if (file_of[entry.rank] == kNoFile) file_of[entry.rank] = plan.file_count++;
      entry.file = file_of[entry.rank];
    }
    plan.objects.push_back(std::move(entry));
  }
  return plan;
}

}  // namespace shardkeep
