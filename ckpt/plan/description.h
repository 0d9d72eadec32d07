// Describes a rank's tensors to the planner of a save.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/model/state_dict.h"
#include "ckpt/model/tensor.h"

namespace shardkeep {

// The names, types and boxes of one rank's tensors, without their memory. Layers repeat, so each
// distinct list of boxes is stored once.
class RankDescription {
 public:
  struct Entry {
    TensorInfo info;  // For an alias, only `name` and `alias_of` are used.
    Replicas replicas = Replicas::kCompare;
    uint64_t box_list = 0;
  };

  // Adds a tensor. Its `boxes` must be non-empty and have passed CheckBox.
  void Add(TensorInfo info, std::vector<Box> boxes, Replicas replicas = Replicas::kCompare);

  const std::vector<Entry>& entries() const { return entries_; }
  const std::vector<std::vector<Box>>& box_lists() const { return box_lists_; }

  std::string Serialize() const;
  static RankDescription Parse(std::string_view bytes);

 private:
  std::vector<Entry> entries_;
  std::vector<std::vector<Box>> box_lists_;
  std::map<std::vector<Box>, uint64_t> list_numbers_;
};

// Returns the name under which `rank` stores or finds the entry `name` of its state.
std::string StoredName(const std::string& name, bool per_rank, int rank, int rank_count);

}  // namespace shardkeep
