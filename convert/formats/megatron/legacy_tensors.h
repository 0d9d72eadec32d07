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

  // `array` is the rank's weight `entry`, or a state of it that goes under `prefix`. A part of a
  // weight that came before becomes a replica.
  void Add(const RankFile& rank, const LocalEntry& entry, const StoredArray& array,
           const std::string& prefix = "");

  // Adds the tensors to the assembly.
  void Finish();

 private:
  struct Tensor {
    std::string key;  // Of the weight.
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
  // For weights whose cut is not known, by name and position.
  std::map<std::pair<std::string, Dims>, StoredArray> first_copies_;
  std::set<std::string> unknown_;  // The keys that are left out.
};

}  // namespace shardkeep::megatron
