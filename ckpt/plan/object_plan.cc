#include "ckpt/plan/object_plan.h"

#include <map>
#include <tuple>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"

namespace shardkeep {
namespace {

// The distinct values that the ranks offer under one name, in the order of their lowest ranks.
struct OfferedValues {
  std::vector<PlacedObject> values;
  CopyHolders holders;
  std::map<std::tuple<uint64_t, int64_t, bool>, size_t> places;

  void Add(const ObjectOffer& offer, int rank) {
    if (!values.empty() && offer != values[0].object) {
      if (offer.replicas == Replicas::kCompare || offer.replicas != values[0].object.replicas) {
        Fail(ErrorKind::kInvalidArgument,
             "object {} differs between rank {} and rank {}. Make them agree, declare it per rank, "
             "or ask on all ranks to keep all copies.",
             Quoted(offer.name), values[0].rank, rank);
      }
      if (offer.replicas == Replicas::kTakeFirst) return;
    }
    const auto [place, is_new] =
        places.try_emplace({offer.digest, offer.size_bytes, offer.is_bytes}, values.size());
    if (is_new) {
      values.push_back({offer, rank});
      holders.emplace_back();
    }
    holders[place->second].Append(rank);
  }
};

}  // namespace

ObjectPlan PlanObjects(std::span<const RankObjects> ranks, int64_t file_count) {
  // Every rank of every load receives the whole manifest.
  constexpr int64_t kLargestInManifest = 64 * kKiB;
  constexpr int64_t kTotalInManifest = 4 * kMiB;

  std::map<std::string, OfferedValues> offered;
  std::vector<int64_t> file_of;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    file_of.push_back(ranks[rank].file);
    for (const ObjectOffer& offer : ranks[rank].offers) offered[offer.name].Add(offer, rank);
  }

  ObjectPlan plan{{}, file_count};
  std::map<std::string, PlacedObject> placed;
  for (auto& [name, each] : offered) {
    if (each.values.size() == 1) {
      placed[name] = std::move(each.values[0]);
      continue;
    }
    plan.copies[name] = std::move(each.holders);
    for (size_t number = 0; number < each.values.size(); ++number) {
      const std::string copy = CopyName(name, number);
      CheckName(copy);
      if (offered.contains(copy)) {
        Fail(ErrorKind::kInvalidArgument,
             "object {} differs between ranks, and one of its copies would be stored as {}, which "
             "the state holds too. Give that object another name.",
             Quoted(name), Quoted(copy));
      }
      PlacedObject& entry = placed[copy] = std::move(each.values[number]);
      entry.copy_of = std::exchange(entry.object.name, copy);
    }
  }

  int64_t room = kTotalInManifest;
  for (auto& [name, entry] : placed) {
    const int64_t size = entry.object.size_bytes;
    const bool is_common = !entry.object.per_rank && !entry.copy_of;
    if (size == 0 || (is_common && size <= kLargestInManifest && size <= room)) {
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
