// Puts the tensors of Megatron's legacy layout together from the ranks' files.
#pragma once

#include <map>
#include <set>
#include <string>
#include <utility>

#include "convert/formats/megatron/legacy_ranks.h"

namespace shardkeep::megatron {

// Joins the slices that the ranks hold into whole tensors.
class TensorJoiner {
 public:
  TensorJoiner(Assembly& assembly, const LegacyRanks& checkpoint);

  // Adds `array`, which holds the weight `entry` of `rank`. If `prefix` is given, `array` is
  // optimizer state of that weight, and its name gets the prefix. A part of a weight that another
  // rank has added already becomes a replica.
  void Add(const RankFile& rank, const LocalEntry& entry, const StoredArray& array,
           const std::string& prefix = "");

  // Adds the tensors to the assembly.
  void Finish();

 private:
  struct Tensor {
    std::string key;  // The key of the weight that the tensor is, or is optimizer state of.
    DType dtype = DType::kF32;
    Dims shape;
    std::map<Box, StoredArray> chunks;
    std::vector<Chunk> replicas;
  };

  bool IsGated(const LocalEntry& entry, const StoredArray& array) const;

  Assembly& assembly_;
  int64_t tp_;
  std::map<std::string, Dims> local_shapes_;
  std::map<std::string, Tensor> tensors_;
  // The first copy of each weight whose cut is not known, by its name and position.
  std::map<std::pair<std::string, Dims>, StoredArray> first_copies_;
  std::set<std::string> unknown_;  // The keys that are left out.
};

}  // namespace shardkeep::megatron
