#include "ckpt/plan/box_lists.h"

namespace shardkeep {

Box ToBox(FlatBox box) {
  const auto middle = box.begin() + std::ssize(box) / 2;
  return {Dims(box.begin(), middle), Dims(middle, box.end())};
}

void BoxPacker::Add(std::span<const Box> boxes) {
  if (boxes.empty()) return pattern_.push_back(0);
  key_.clear();
  AppendScalar(key_, int64_t{std::ssize(boxes)});
  for (const Box& box : boxes) {
    for (const int64_t value : box.offset) AppendScalar(key_, value);
    for (const int64_t value : box.shape) AppendScalar(key_, value);
  }
  const auto [entry, is_new] = known_.try_emplace(key_, lists_.starts.size());
  if (is_new) {
    lists_.starts.push_back(lists_.numbers.size());
    lists_.numbers.resize(lists_.numbers.size() + key_.size() / sizeof(int64_t));
    std::memcpy(&lists_.numbers[lists_.starts.back()], key_.data(), key_.size());
  }
  pattern_.push_back(entry->second);
}

}  // namespace shardkeep
