// Decides where a save stores each object. Objects are planned apart from tensors, because their
// sizes change from one save to the next.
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
  int64_t file = kNoFile;  // A file that this rank writes in any case, or kNoFile.

  template <typename Archive>
  void serialize(Archive& archive) {
    archive(offers, file);
  }
};

struct PlacedObject {
  ObjectOffer object;
  int rank = 0;            // The rank that supplies the bytes.
  int64_t file = kNoFile;  // The file that holds the object, or kNoFile for the manifest.
  // If the object is one of several copies, this is the name under which `rank` offered it.
  std::optional<std::string> copy_of;

  template <typename Archive>
  void serialize(Archive& archive) {
    archive(object, rank, file, copy_of);
  }
};

struct ObjectPlan {
  std::vector<PlacedObject> objects;  // The objects, sorted by name.
  // The number of files, including those added for ranks that write only objects.
  int64_t file_count = 0;
  // The objects that differ between ranks. Only rank 0 needs this, so it is not serialized.
  std::map<std::string, CopyHolders> copies;

  template <typename Archive>
  void serialize(Archive& archive) {
    archive(objects, file_count);
  }
};

// Places the objects that `ranks` offer. Empty objects go into the manifest, as do small ones that
// are neither per rank nor differing copies, up to 4 MiB in all. The rest go into the file of the
// lowest rank that offers them. Each distinct copy of an object with Replicas::kKeepAll is placed
// under its CopyName. Throws Error (kInvalidArgument) if two ranks give one name different values,
// unless its Replicas setting allows that.
ObjectPlan PlanObjects(std::span<const RankObjects> ranks, int64_t file_count);

}  // namespace shardkeep
