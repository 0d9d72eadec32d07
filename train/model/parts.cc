#include "train/model/parts.h"

#include <algorithm>

namespace shardkeep::train {
namespace {

// Returns how many of the `count` parts each stack gets, or nothing if they cannot divide the
// model. The decoder's blocks are the heavier, so in a tie it gets more parts.
std::vector<int64_t> PartsByStack(const TransformerSpec& spec, int64_t count) {
  const int64_t first = std::ssize(spec.stacks.front().blocks);
  const int64_t last = std::ssize(spec.stacks.back().blocks);
  std::vector<int64_t> best;
  if (spec.stacks.size() == 1) return first % count == 0 ? std::vector{count} : best;
  const auto largest = [&](int64_t encoder) {
    return std::max(first / encoder, last / (count - encoder));
  };
  for (int64_t encoder = 1; encoder < std::min(count, first + 1); ++encoder) {
    if (first % encoder != 0 || last % (count - encoder) != 0) continue;
    if (best.empty() || largest(encoder) < largest(best.front())) best = {encoder, count - encoder};
  }
  return best;
}

}  // namespace

std::vector<std::vector<BlockRange>> CutIntoParts(const TransformerSpec& spec, int64_t count) {
  const std::vector<int64_t> by_stack =
      count == 1 ? std::vector<int64_t>(spec.stacks.size(), 1) : PartsByStack(spec, count);
  std::vector<std::vector<BlockRange>> parts;
  for (size_t stack = 0; stack < by_stack.size(); ++stack) {
    const int64_t size = std::ssize(spec.stacks[stack].blocks) / by_stack[stack];
    for (int64_t i = 0; i < by_stack[stack]; ++i) {
      if (std::ssize(parts) < count) parts.emplace_back();
      parts.back().push_back({stack, {i * size, (i + 1) * size}});
    }
  }
  return parts;
}

std::map<std::string, std::set<int>> WeightsTiedAcrossStages(const TransformerSpec& spec,
                                                             const Parallelism& sizes) {
  std::map<std::string, std::set<int>> stages = {{spec.head.weight, {sizes.pp - 1}}};
  int part = 0;
  for (const std::vector<BlockRange>& block_ranges :
       CutIntoParts(spec, int64_t{sizes.pp} * sizes.vpp)) {
    const int stage = part++ % sizes.pp;
    for (const auto& [stack, blocks] : block_ranges) {
      if (blocks.begin == 0) stages[spec.token_embedding].insert(stage);
      stages[spec.stacks[stack].relative_table].insert(stage);
    }
  }
  std::erase_if(stages,
                [](const auto& each) { return each.first.empty() || each.second.size() < 2; });
  return stages;
}

}  // namespace shardkeep::train
