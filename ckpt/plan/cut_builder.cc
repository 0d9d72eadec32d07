#include "ckpt/plan/cut_builder.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

namespace shardkeep {
namespace {

// Returns the indices along `dim` at which some box begins, followed by the extent.
Dims AllEdges(const Dims& shape, std::span<const FlatBox> boxes, size_t dim) {
  // The sorted cells of a grid show each edge for the first time in ascending order.
  Dims edges = {0};
  for (const FlatBox box : boxes) {
    if (box[dim] > edges.back()) edges.push_back(box[dim]);
  }
  edges.push_back(shape[dim]);
  return edges;
}

// Returns the indices along `dim` at which a box begins and none crosses, followed by the extent.
Dims CleanEdges(const Dims& shape, std::span<const Box> boxes, size_t dim) {
  std::vector<Range> spans;
  spans.reserve(boxes.size());
  for (const Box& box : boxes) spans.push_back({box.offset[dim], box.offset[dim] + box.shape[dim]});
  std::ranges::sort(spans);
  Dims edges;
  int64_t reach = 0;
  for (const Range& span : spans) {
    if (span.begin >= reach) edges.push_back(span.begin);
    reach = std::max(reach, span.end);
  }
  edges.push_back(shape[dim]);
  return edges;
}

std::optional<BuiltCut> BuildGrid(const Dims& shape, std::span<const Box> boxes,
                                  const std::vector<size_t>& order) {
  std::vector<int64_t> numbers(2 * shape.size() * boxes.size());
  std::vector<FlatBox> flat;
  flat.reserve(boxes.size());
  int64_t* next = numbers.data();
  for (const size_t i : order) {
    flat.emplace_back(next, 2 * shape.size());
    next = std::ranges::copy(boxes[i].shape, std::ranges::copy(boxes[i].offset, next).out).out;
  }
  std::optional<Cut> grid = AsGrid(shape, flat);
  if (!grid) return std::nullopt;
  BuiltCut built{std::move(*grid), order};
  for (const size_t i : order) built.elements.push_back(ElementCount(boxes[i].shape));
  return built;
}

// Groups the boxes into column strips. Tensor parallelism cuts columns, and flat ranges then cut
// the strips that result.
std::map<Box, std::vector<size_t>> SortIntoStrips(const Dims& shape, std::span<const Box> boxes,
                                                  std::span<const size_t> order) {
  std::vector<Dims> edges(shape.size());
  for (size_t dim = 1; dim < shape.size(); ++dim) edges[dim] = CleanEdges(shape, boxes, dim);
  std::map<Box, std::vector<size_t>> strips;
  Box strip = WholeBox(shape);
  for (const size_t i : order) {
    for (size_t dim = 1; dim < shape.size(); ++dim) {
      const auto after = std::ranges::upper_bound(edges[dim], boxes[i].offset[dim]);
      strip.offset[dim] = *(after - 1);
      strip.shape[dim] = *after - *(after - 1);
    }
    strips[strip].push_back(i);
  }
  return strips;
}

// Adds `strip` to `built` as a region. `members` are the indices of its boxes, which must be
// sorted, and each contiguous in `strip`.
void AddFlatRegion(const Box& strip, const std::vector<size_t>& members, std::span<const Box> boxes,
                   std::span<const size_t> labels, BuiltCut& built) {
  const auto start_of = [&](size_t at) {
    return at == members.size() ? ElementCount(strip.shape)
                                : FlatIndex(strip, boxes[members[at]].offset);
  };
  Cut::Region region{strip, Runs::Of({0})};
  for (size_t begin = 0; begin < members.size();) {
    size_t end = begin + 1;
    while (end < members.size() && end - begin < 2 * strip.shape.size() - 1 &&
           labels[members[end]] == labels[members[begin]]) {
      ++end;
    }
    // A reader derives the pieces from the range, so it must arrive at these very boxes.
    const auto box_of = [&](size_t i) -> const Box& { return boxes[i]; };
    while (end - begin > 1 &&
           !std::ranges::equal(FlatRangeBoxes(strip, {start_of(begin), start_of(end)}),
                               std::span(members).subspan(begin, end - begin), {}, {}, box_of)) {
      --end;
    }
    region.bounds.Append(start_of(end));
    built.first_box.push_back(members[begin]);
    built.elements.push_back(start_of(end) - start_of(begin));
    begin = end;
  }
  built.cut.regions.push_back(std::move(region));
}

}  // namespace

std::optional<Cut> AsGrid(const Dims& shape, std::span<const FlatBox> boxes) {
  if (boxes.empty()) return std::nullopt;
  Cut cut{.is_grid = true};
  size_t cells_per_step = boxes.size();
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    const Dims edges = AllEdges(shape, boxes, dim);
    const size_t steps = edges.size() - 1;
    if (cells_per_step % steps != 0) return std::nullopt;
    cells_per_step /= steps;
    for (size_t i = 0; i < boxes.size(); ++i) {
      const size_t at = i / cells_per_step % steps;
      if (boxes[i][dim] != edges[at] || boxes[i][shape.size() + dim] != edges[at + 1] - edges[at]) {
        return std::nullopt;
      }
    }
    cut.grid.push_back(Runs::Of(edges));
  }
  if (cells_per_step != 1) return std::nullopt;
  return cut;
}

BuiltCut BuildCut(const Dims& shape, std::span<const Box> boxes, std::span<const size_t> labels) {
  if (boxes.empty()) return {};
  std::vector<size_t> order(boxes.size());
  std::iota(order.begin(), order.end(), 0);
  if (!std::ranges::is_sorted(boxes)) {
    std::ranges::sort(order, [&](size_t a, size_t b) { return boxes[a] < boxes[b]; });
  }
  if (std::optional<BuiltCut> grid = BuildGrid(shape, boxes, order)) return std::move(*grid);

  BuiltCut built;
  for (const auto& entry : SortIntoStrips(shape, boxes, order)) {
    const Box& strip = entry.first;
    const std::vector<size_t>& members = entry.second;
    if (std::ranges::all_of(members, [&](size_t i) { return IsContiguousIn(boxes[i], strip); })) {
      AddFlatRegion(strip, members, boxes, labels, built);
    } else {
      for (const size_t i : members) AddFlatRegion(boxes[i], {i}, boxes, labels, built);
    }
  }
  return built;
}

}  // namespace shardkeep
