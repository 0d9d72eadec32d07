// Objects are planned apart from tensors, because their sizes change from one save to the next.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ckpt/model/copy_table.h"
#include "ckpt/model/source.h"
#include "ckpt/model/state_dict.h"

namespace shardkeep {

inline constexpr int64_t kNoFile = -1;

struct ObjectOffer {
  std::string name;
  bool is_bytes = false;
  bool per_rank = false;
  int64_t size_bytes = 0;
  uint64_t digest = 0;
  Replicas replicas = Replicas::kCompare;

  bool operator==(const ObjectOffer&) const = default;

  template <typename Archive>
  void serialize(Archive& archive) {
    archive(name, is_bytes, per_rank, size_bytes, digest, replicas);
  }
};

struct RankObjects {
  std::vector<ObjectOffer> offers;
  int64_t file = kNoFile;  // One that this rank writes in any case.

  template <typename Archive>
  void serialize(Archive& archive) {
    archive(offers, file);
  }
};

struct PlacedObject {
  ObjectOffer object;
  int rank = 0;            // Supplies the bytes.
  int64_t file = kNoFile;  // kNoFile means in the manifest.
  std::optional<std::string>
      copy_of;  // If it is one of several copies, the name that `rank` offered it by.

  template <typename Archive>
  void serialize(Archive& archive) {
    archive(object, rank, file, copy_of);
  }
};

struct ObjectPlan {
  std::vector<PlacedObject> objects;          // Sorted by name.
  int64_t file_count = 0;                     // With those added for ranks that write only objects.
  std::map<std::string, CopyHolders> copies;  // Only rank 0 needs this, so it is not serialized.

  template <typename Archive>
  void serialize(Archive& archive) {
    archive(objects, file_count);
  }
};

// Small common objects go into the manifest, and the rest into the file of their lowest rank.
// Each distinct copy of an object with Replicas::kKeepAll is placed under its CopyName.
// Throws Error (kInvalidArgument) if two ranks give one name different values, and may not.
ObjectPlan PlanObjects(std::span<const RankObjects> ranks, int64_t file_count);

}  // namespace shardkeep
