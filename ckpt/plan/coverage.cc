#include "ckpt/plan/coverage.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace shardkeep {
namespace {

// Sweeps along `dim`. Between two edges the same boxes are present, and they must cover the
// remaining dimensions. `slab` is whole from `dim` on, and all of `members` span it before `dim`.
std::optional<CoverageFlaw> Sweep(std::span<const Box> boxes, std::vector<size_t> members, Box slab,
                                  size_t dim) {
  if (members.empty()) return CoverageFlaw{slab, {}};
  if (dim == slab.shape.size()) {
    if (members.size() == 1) return std::nullopt;
    std::ranges::sort(members);
    return CoverageFlaw{Intersect(boxes[members[0]], boxes[members[1]]).value_or(slab),
                        {members[0], members[1]}};
  }
  const auto begin_of = [&](size_t i) { return boxes[i].offset[dim]; };
  const auto end_of = [&](size_t i) { return boxes[i].offset[dim] + boxes[i].shape[dim]; };
  std::ranges::sort(members, {}, begin_of);

  const int64_t extent = slab.shape[dim];
  std::vector<size_t> present;
  auto waiting = members.begin();
  for (int64_t at = 0; at < extent;) {
    std::erase_if(present, [&](size_t i) { return end_of(i) <= at; });
    while (waiting != members.end() && begin_of(*waiting) == at) present.push_back(*waiting++);
    int64_t edge = waiting == members.end() ? extent : begin_of(*waiting);
    for (const size_t i : present) edge = std::min(edge, end_of(i));
    slab.offset[dim] = at;
    slab.shape[dim] = edge - at;
    if (auto flaw = Sweep(boxes, present, slab, dim + 1)) return flaw;
    at = edge;
  }
  return std::nullopt;
}

}  // namespace

std::optional<CoverageFlaw> FindCoverageFlaw(const Dims& shape, std::span<const Box> boxes) {
  if (ElementCount(shape) == 0) return std::nullopt;
  std::vector<size_t> all(boxes.size());
  std::iota(all.begin(), all.end(), 0);
  return Sweep(boxes, std::move(all), WholeBox(shape), 0);
}

}  // namespace shardkeep
