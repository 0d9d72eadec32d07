#include "ckpt/sharing/demand.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "ckpt/base/mix_bits.h"
#include "ckpt/dist/distinct.h"
#include "ckpt/model/serialization.h"
#include "ckpt/plan/box_lists.h"

namespace shardkeep {

template <typename Archive>
void serialize(Archive& archive, Share& share) {
  archive(share.box, share.audience);
}

template <typename Archive>
void serialize(Archive& archive, Demand& demand) {
  archive(demand.audiences, demand.patterns, demand.pattern_of);
}

namespace {

// A run of this size wastes an eighth at most, even in the largest blocks.
constexpr int64_t kLongRunBytes = 512 * kKiB;

// Returns a hash of the elements of a box. The hashes of boxes that cover another exactly once add
// up to the hash of that one, and for any other set of boxes that is very unlikely.
uint64_t CoverHash(const Dims* offset, const Dims& shape) {
  uint64_t product = 1;
  for (size_t d = 0; d < shape.size(); ++d) {
    const uint64_t begin = (offset != nullptr ? (*offset)[d] : 0) + MixBits(d + 1);
    product *= MixBits(begin + shape[d]) - MixBits(begin);
  }
  return product;
}

// Says whether wants are cheap to read alone. Layers repeat, so it remembers the answer for each
// cut and box.
class CostJudge {
 public:
  explicit CostJudge(const Source& source) : source_(source) {}

  bool IsCheap(const Want& want) {
    const TensorInfo& tensor = source_.tensors()[want.tensor];
    const bool is_transposed = source_.IsTransposed(want.tensor);
    if (!tensor.cut) return Judge(want, is_transposed);
    const auto key = std::tuple(tensor.cut.get(), tensor.dtype, is_transposed);
    const auto [known, is_new] = known_[key].try_emplace(*want.box);
    if (is_new) known->second = Judge(want, is_transposed);
    return known->second;
  }

 private:
  bool Judge(const Want& want, bool is_transposed) const {
    const TensorInfo& tensor = source_.tensors()[want.tensor];
    const std::vector<PiecePlace> places = source_.PlacesIn(want.tensor, *want.box);
    if (places.empty())
      return IsCheapAlone(*want.box, WholeBox(tensor.shape), tensor.dtype, is_transposed);
    return std::ranges::all_of(places, [&](const PiecePlace& place) {
      return IsCheapAlone(Intersect(place.box, *want.box).value(), place.box, tensor.dtype,
                          is_transposed);
    });
  }

  const Source& source_;
  std::map<std::tuple<const Cut*, DType, bool>, std::map<Box, bool>> known_;
};

// Returns the tensors that some rank wants, unless the ranks cover them exactly once with cheap
// reads. A mistake here costs only time. All ranks must call this together.
std::vector<size_t> FindCandidates(const Source& source, std::span<const Want> wants,
                                   const Group& group) {
  constexpr uint64_t kCostly = MixBits(0xC057);
  std::vector<uint64_t> sums(source.tensors().size());
  group.OnAll([&] {
    CostJudge judge(source);
    for (const Want& want : wants) {
      sums[want.tensor] +=
          judge.IsCheap(want) ? CoverHash(&want.box->offset, want.box->shape) : kCostly;
    }
  });
  group.AllReduce(sums, Reduction::kSum);
  std::vector<size_t> candidates;
  for (size_t i = 0; i < sums.size(); ++i) {
    if (sums[i] != 0 && sums[i] != CoverHash(nullptr, source.tensors()[i].shape))
      candidates.push_back(i);
  }
  return candidates;
}

BoxPacker PackWants(std::span<const Want> wants, std::span<const size_t> tensors) {
  BoxPacker packer;
  std::vector<Box> boxes;
  for (const size_t tensor : tensors) {
    boxes.clear();
    for (const Want& want : std::ranges::equal_range(wants, tensor, {}, &Want::tensor))
      boxes.push_back(*want.box);
    packer.Add(boxes);
  }
  return packer;
}

// Builds the Demand on rank 0. Ranks that number their lists of boxes alike have one role, and
// tensors that have the same list in every role have one pattern.
class DemandBuilder {
 public:
  DemandBuilder(const Distinct& roles, std::span<const std::string> lists)
      : role_of_rank_(roles.of_rank), roles_(roles.messages.size()), lists_(lists.size()) {
    for (size_t i = 0; i < roles_.size(); ++i) Decode(roles.messages[i], roles_[i]);
    for (size_t i = 0; i < lists_.size(); ++i) Decode(lists[i], lists_[i]);
  }

  Demand Build(const Source& source, std::span<const size_t> tensors) && {
    std::map<std::vector<uint32_t>, uint32_t> patterns;
    std::vector<uint32_t> list_of_role(roles_.size());
    for (size_t i = 0; i < tensors.size(); ++i) {
      for (size_t role = 0; role < roles_.size(); ++role) list_of_role[role] = roles_[role].at(i);
      const auto [pattern, is_new] = patterns.try_emplace(list_of_role, patterns.size());
      if (is_new) AddPattern(list_of_role, source.tensors()[tensors[i]].shape.size());
      demand_.pattern_of.push_back(pattern->second);
    }
    return std::move(demand_);
  }

 private:
  void AddPattern(std::span<const uint32_t> list_of_role, size_t dimensions) {
    std::map<Box, Runs> ranks_of_box;
    for (int rank = 0; rank < std::ssize(lists_); ++rank) {
      lists_[rank].ForEachBox(list_of_role[role_of_rank_[rank]], dimensions,
                              [&](FlatBox box) { ranks_of_box[ToBox(box)].Append(rank); });
    }
    std::vector<Share>& shares = demand_.patterns.emplace_back();
    for (const auto& [box, ranks] : ranks_of_box) {
      const auto [audience, is_new] = audiences_.try_emplace(ranks, audiences_.size());
      if (is_new) demand_.audiences.push_back(ranks);
      shares.push_back({box, audience->second});
    }
  }

  std::vector<size_t> role_of_rank_;
  std::vector<std::vector<uint32_t>> roles_;
  std::vector<BoxLists> lists_;
  std::map<Runs, uint32_t> audiences_;
  Demand demand_;
};

}  // namespace

bool IsCheapAlone(const Box& part, const Box& stored, DType dtype, bool is_transposed) {
  if (part == stored) return true;
  const size_t dimensions = part.shape.size();
  int64_t run = 1;
  for (size_t i = dimensions; i-- > 0;) {
    const bool is_swapped = is_transposed && dimensions >= 2 && i + 2 >= dimensions;
    const size_t d = is_swapped ? 2 * dimensions - 3 - i : i;
    run *= part.shape[d];
    if (part.shape[d] != stored.shape[d]) break;
  }
  return run >= kLongRunBytes * 8 / BitsPerElement(dtype);
}

Demand GatherDemand(const Source& source, std::span<const Want> wants, const Group& group) {
  std::vector<size_t> tensors = FindCandidates(source, wants, group);
  if (tensors.empty()) return {};
  BoxPacker packer;
  const std::vector<std::string> lists = group.Collect([&] {
    packer = PackWants(wants, tensors);
    return Encode(packer.lists());
  });
  const Distinct roles = GatherDistinct(Encode(packer.pattern()), group);
  Demand demand = group.OnRoot([&] { return DemandBuilder(roles, lists).Build(source, tensors); });
  demand.tensors = std::move(tensors);
  return demand;
}

}  // namespace shardkeep
