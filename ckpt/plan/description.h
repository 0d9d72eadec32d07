#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/model/state_dict.h"
#include "ckpt/model/tensor.h"

namespace shardkeep {

// What one rank offers to a save, without the memory. Layers repeat, so each distinct list of boxes
// stands once.
class RankDescription {
 public:
  struct Entry {
    TensorInfo info;  // Of an alias, only the two names count.
    Replicas replicas = Replicas::kCompare;
    uint64_t box_list = 0;
  };

  // The boxes are non-empty and have passed CheckBox.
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

// The name under which this rank stores, or finds, an entry of its state.
std::string StoredName(const std::string& name, bool per_rank, int rank, int rank_count);

RankDescription Describe(const StateDict& state, int rank, int rank_count);

}  // namespace shardkeep
