// Stores boxes as plain numbers. Rank 0 holds the boxes of all ranks, and each Box would cost two
// allocations.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "ckpt/model/box.h"

namespace shardkeep {

// A box's offset, followed by its shape. FlatBoxes sort as Boxes do.
using FlatBox = std::span<const int64_t>;

Box ToBox(FlatBox box);

// Numbered lists of boxes. List 0 is the empty one.
struct BoxLists {
  // Each list is stored as a count, followed by that many boxes.
  std::vector<int64_t> numbers = {0};
  std::vector<uint64_t> starts = {0};

  template <typename Visitor>
  void ForEachBox(uint32_t list, size_t dimensions, Visitor visit) const {
    const int64_t* at = &numbers[starts[list]];
    for (int64_t left = *at++; left > 0; --left, at += 2 * dimensions) {
      visit(FlatBox(at, 2 * dimensions));
    }
  }

  template <typename Archive>
  void serialize(Archive& archive) {
    archive(numbers, starts);
  }
};

// Collects the boxes that one rank holds of each of its tensors. Layers repeat, so each distinct
// list is stored once.
class BoxPacker {
 public:
  // Adds the `boxes` of the next tensor.
  void Add(std::span<const Box> boxes);

  const BoxLists& lists() const { return lists_; }
  // Returns the number of each tensor's list.
  const std::vector<uint32_t>& pattern() const { return pattern_; }

 private:
  BoxLists lists_;
  std::vector<uint32_t> pattern_;
  std::unordered_map<std::string, uint32_t> known_;
  std::string key_;
};

}  // namespace shardkeep
