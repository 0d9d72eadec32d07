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
  std::vector<Box> boxes;
  std::vector<std::vector<int>> holders;

  std::string Describe(size_t i) const {
    return fmt::format("{} on {}", FormatBox(boxes[i]), FormatRanks(holders[i]));
  }
};

DistinctBoxes MergeReplicas(const TensorInfo& tensor, std::span<const RankBoxes> offers) {
  std::map<Box, std::vector<int>> holders;
  for (const RankBoxes& offer : offers) {
    for (const Box& box : *offer.boxes) holders[box].push_back(offer.rank);
  }
  DistinctBoxes distinct;
  for (auto& [box, ranks] : holders) {
    std::ranges::sort(ranks);
    if (const auto twice = std::ranges::adjacent_find(ranks); twice != ranks.end()) {
      Fail(ErrorKind::kInvalidArgument,
           "tensor {} has an overlap: rank {} describes {} twice. Add each part once.",
           Quoted(tensor.name), *twice, FormatBox(box));
    }
    distinct.boxes.push_back(box);
    distinct.holders.push_back(std::move(ranks));
  }
  return distinct;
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

Holdings ResolveHoldings(const TensorInfo& tensor, std::span<const RankBoxes> offers) {
  const DistinctBoxes distinct = MergeReplicas(tensor, offers);
  if (std::ssize(distinct.boxes) > kMaxCells) {
    Fail(ErrorKind::kInvalidArgument, "tensor {} has {} pieces; the limit is {}.",
         Quoted(tensor.name), distinct.boxes.size(), kMaxCells);
  }
  if (const auto flaw = FindCoverageFlaw(tensor.shape, distinct.boxes)) {
    FailCoverage(tensor, distinct, *flaw);
  }

  std::map<std::vector<int>, size_t> holder_sets;
  std::vector<size_t> labels;
  labels.reserve(distinct.holders.size());
  for (const std::vector<int>& ranks : distinct.holders) {
    labels.push_back(holder_sets.try_emplace(ranks, holder_sets.size()).first->second);
  }
  BuiltCut built = BuildCut(tensor.shape, distinct.boxes, labels);

  Holdings holdings{std::make_shared<const Cut>(std::move(built.cut)), {}};
  for (const size_t box : built.first_box) holdings.cells.push_back({0, distinct.holders[box]});
  holdings.cut->ForEachPiece(WholeBox(tensor.shape), [&](int64_t cell, const Box& piece) {
    holdings.cells[cell].elements += ElementCount(piece.shape);
  });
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
