#include "ckpt/plan/holdings.h"

#include <algorithm>
#include <map>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/model/limits.h"
#include "ckpt/plan/coverage.h"
#include "ckpt/plan/cut_builder.h"

namespace shardkeep {
namespace {

struct DistinctBoxes {
  std::vector<FlatBox> flat;  // The distinct boxes, sorted.
  std::vector<std::span<const int>> holders;
  std::vector<Box> boxes;  // The boxes of `flat` as Box objects, filled only when needed.

  std::string Describe(size_t i) const {
    return fmt::format("{} on {}", FormatBox(boxes[i]), FormatRanks(holders[i]));
  }
};

bool Precedes(const OfferedBox& a, const OfferedBox& b) {
  const auto [left, right] = std::ranges::mismatch(a.box, b.box);
  return left == a.box.end() ? a.rank < b.rank : *left < *right;
}

// Merges equal boxes from different ranks. The result's holders point into `ranks`.
DistinctBoxes MergeReplicas(const TensorInfo& tensor, std::vector<OfferedBox>& offers,
                            std::vector<int>& ranks) {
  if (!std::ranges::is_sorted(offers, Precedes)) std::ranges::stable_sort(offers, Precedes);
  ranks.resize(offers.size());
  DistinctBoxes distinct;
  for (size_t i = 0; i < offers.size(); ++i) {
    ranks[i] = offers[i].rank;
    if (i == 0 || !std::ranges::equal(offers[i].box, offers[i - 1].box)) {
      distinct.flat.push_back(offers[i].box);
      distinct.holders.emplace_back(&ranks[i], 1);
      continue;
    }
    if (ranks[i] == ranks[i - 1]) {
      Fail(ErrorKind::kInvalidArgument,
           "tensor {} has an overlap: rank {} describes {} twice. Add each part once.",
           Quoted(tensor.name), ranks[i], FormatBox(ToBox(offers[i].box)));
    }
    std::span<const int>& holders = distinct.holders.back();
    holders = {holders.data(), holders.size() + 1};
  }
  return distinct;
}

int64_t ElementsOf(FlatBox box) {
  int64_t count = 1;
  for (const int64_t extent : box.subspan(box.size() / 2)) count *= extent;
  return count;
}

// Returns a label for each box, which is equal for boxes with the same holders. Even numbers stand
// for single ranks, and odd ones for sets of ranks.
std::vector<size_t> LabelByHolders(const DistinctBoxes& distinct) {
  std::map<std::vector<int>, size_t> sets;
  std::vector<size_t> labels;
  labels.reserve(distinct.holders.size());
  for (const std::span<const int> ranks : distinct.holders) {
    labels.push_back(
        ranks.size() == 1
            ? 2 * static_cast<size_t>(ranks[0])
            : 2 * sets.try_emplace({ranks.begin(), ranks.end()}, sets.size()).first->second + 1);
  }
  return labels;
}

[[noreturn]] void FailCoverage(const TensorInfo& tensor, const DistinctBoxes& distinct,
                               const CoverageFlaw& flaw) {
  if (!flaw.boxes.empty()) {
    Fail(ErrorKind::kInvalidArgument,
         "tensor {} has an overlap at {}, between {} and {}. Pieces must be disjoint, or equal "
         "boxes on different ranks.",
         Quoted(tensor.name), FormatBox(flaw.region), distinct.Describe(flaw.boxes[0]),
         distinct.Describe(flaw.boxes[1]));
  }
  // The pieces that sort next to the gap are the likeliest culprits.
  constexpr size_t kShown = 4;
  const size_t near =
      std::ranges::lower_bound(distinct.boxes, flaw.region) - distinct.boxes.begin();
  const size_t first = near - std::min(near, kShown / 2);
  std::string held;
  for (size_t i = first; i < std::min(first + kShown, distinct.boxes.size()); ++i) {
    held += (held.empty() ? "" : "; ") + distinct.Describe(i);
  }
  Fail(ErrorKind::kInvalidArgument,
       "tensor {} of shape {} has a gap: no rank holds {}. Pieces nearby: {}. Check each rank's "
       "offsets.",
       Quoted(tensor.name), FormatShape(tensor.shape), FormatBox(flaw.region),
       held.empty() ? "none" : held);
}

}  // namespace

Holdings ResolveHoldings(const TensorInfo& tensor, std::vector<OfferedBox> offers) {
  Holdings holdings;
  DistinctBoxes distinct = MergeReplicas(tensor, offers, holdings.ranks);
  if (std::ssize(distinct.flat) > kMaxCells) {
    Fail(ErrorKind::kInvalidArgument, "tensor {} has {} pieces; the limit is {}.",
         Quoted(tensor.name), distinct.flat.size(), kMaxCells);
  }
  // Most cuts are grids, which can be handled without allocating a Box for each piece.
  if (std::optional<Cut> grid = AsGrid(tensor.shape, distinct.flat)) {
    holdings.cut = std::make_shared<const Cut>(std::move(*grid));
    holdings.cells.reserve(distinct.flat.size());
    for (size_t i = 0; i < distinct.flat.size(); ++i) {
      holdings.cells.push_back({ElementsOf(distinct.flat[i]), distinct.holders[i]});
    }
    return holdings;
  }

  distinct.boxes.reserve(distinct.flat.size());
  for (const FlatBox box : distinct.flat) distinct.boxes.push_back(ToBox(box));
  if (const auto flaw = FindCoverageFlaw(tensor.shape, distinct.boxes)) {
    FailCoverage(tensor, distinct, *flaw);
  }
  BuiltCut built = BuildCut(tensor.shape, distinct.boxes, LabelByHolders(distinct));
  holdings.cut = std::make_shared<const Cut>(std::move(built.cut));
  holdings.cells.reserve(built.elements.size());
  for (size_t cell = 0; cell < built.elements.size(); ++cell) {
    holdings.cells.push_back({built.elements[cell], distinct.holders[built.first_box[cell]]});
  }
  return holdings;
}

std::string FormatRanks(std::span<const int> ranks) {
  constexpr size_t kShown = 4;
  if (ranks.size() == 1) return fmt::format("rank {}", ranks[0]);
  std::string text = "ranks";
  for (size_t i = 0; i < std::min(ranks.size(), kShown); ++i) {
    const char* before = i == 0 ? "" : ",";
    text += fmt::format("{} {}", i + 1 == ranks.size() ? " and" : before, ranks[i]);
  }
  if (ranks.size() > kShown) text += fmt::format(" and {} more", ranks.size() - kShown);
  return text;
}

}  // namespace shardkeep
