#include "ckpt/plan/cut_builder.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <optional>
#include <utility>

namespace shardkeep {
namespace {

// Where some box begins along `dim`, and the extent.
Dims AllEdges(const Dims& shape, std::span<const Box> boxes, size_t dim) {
  Dims edges = {shape[dim]};
  for (const Box& box : boxes) edges.push_back(box.offset[dim]);
  std::ranges::sort(edges);
  edges.erase(std::unique(edges.begin(), edges.end()), edges.end());
  return edges;
}

// Those of them that no box crosses.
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

std::optional<BuiltCut> AsGrid(const Dims& shape, std::span<const Box> boxes) {
  BuiltCut built;
  built.cut.is_grid = true;
  size_t cells = 1;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    const Dims edges = AllEdges(shape, boxes, dim);
    // Each box is one or more cells of this grid, so equal counts mean one each.
    cells *= edges.size() - 1;
    if (cells > boxes.size()) return std::nullopt;
    built.cut.grid.push_back(Runs::Of(edges));
  }
  built.first_box.resize(boxes.size());
  std::iota(built.first_box.begin(), built.first_box.end(), 0);
  std::ranges::sort(built.first_box, [&](size_t a, size_t b) { return boxes[a] < boxes[b]; });
  return built;
}

// Tensor parallelism cuts columns, and flat ranges cut the strips that result.
std::map<Box, std::vector<size_t>> SortIntoStrips(const Dims& shape, std::span<const Box> boxes) {
  std::vector<Dims> edges(shape.size());
  for (size_t dim = 1; dim < shape.size(); ++dim) edges[dim] = CleanEdges(shape, boxes, dim);
  std::map<Box, std::vector<size_t>> strips;
  for (size_t i = 0; i < boxes.size(); ++i) {
    Box strip = WholeBox(shape);
    for (size_t dim = 1; dim < shape.size(); ++dim) {
      const auto after = std::ranges::upper_bound(edges[dim], boxes[i].offset[dim]);
      strip.offset[dim] = *(after - 1);
      strip.shape[dim] = *after - *(after - 1);
    }
    strips[strip].push_back(i);
  }
  return strips;
}

// `members` are each contiguous in `strip`.
void AddFlatRegion(const Box& strip, std::vector<size_t> members, std::span<const Box> boxes,
                   std::span<const size_t> labels, BuiltCut& built) {
  std::ranges::sort(members, [&](size_t a, size_t b) { return boxes[a] < boxes[b]; });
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
    while (!std::ranges::equal(FlatRangeBoxes(strip, {start_of(begin), start_of(end)}),
                               std::span(members).subspan(begin, end - begin), {}, {}, box_of)) {
      --end;
    }
    region.bounds.Append(start_of(end));
    built.first_box.push_back(members[begin]);
    begin = end;
  }
  built.cut.regions.push_back(std::move(region));
}

}  // namespace

BuiltCut BuildCut(const Dims& shape, std::span<const Box> boxes, std::span<const size_t> labels) {
  if (boxes.empty()) return {};
  if (std::optional<BuiltCut> grid = AsGrid(shape, boxes)) return std::move(*grid);

  BuiltCut built;
  for (const auto& entry : SortIntoStrips(shape, boxes)) {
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
