#include "ckpt/sharing/share_plan.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "ckpt/base/mix_bits.h"
#include "ckpt/model/tiling.h"

namespace shardkeep {
namespace {

// Spreads the reading of a checkpoint's files over the ranks.
class ReaderChoice {
 public:
  ReaderChoice(const Source& source, int rank_count) : rank_count_(rank_count) {
    for (const StoredFile& file : source.contents().files)
      file_starts_.push_back(file_starts_.back() + std::max<int64_t>(1, file.size_bytes));
  }

  // The number that stands for the file of a tensor that is derived from others.
  size_t unknown_file() const { return file_starts_.size() - 1; }

  // Returns which of `ranks` reads a tile of `file`. `position` is about where the tile would lie
  // if all tensors followed each other, and keeps neighbours with one reader.
  int64_t ReaderOf(size_t file, int64_t position, const Runs& ranks) const {
    const int64_t favourite = FavouriteOf(file, position);
    const int64_t count = ranks.size();
    if (count < 2) return ranks[0];
    if (ranks.Contains(favourite)) return favourite;
    return ranks[static_cast<int64_t>(MixBits(favourite + 1) % count)];
  }

 private:
  // Each rank has an equal stretch of all files' bytes. A file that spans several stretches is
  // dealt out to their ranks. Any other goes to the rank of its number, which in the layout of the
  // save is the rank that wrote it.
  int64_t FavouriteOf(size_t file, int64_t position) const {
    const int64_t stretch = CeilDiv(file_starts_.back(), rank_count_);
    const Range bytes = file < unknown_file() ? Range{file_starts_[file], file_starts_[file + 1]}
                                              : Range{0, file_starts_.back()};
    if (bytes.size() < stretch + stretch / 2) return static_cast<int64_t>(file % rank_count_);
    // The multiples of the golden ratio spread evenly, at whatever interval they are taken.
    constexpr uint64_t kGolden = 0x9E3779B97F4A7C15;
    constexpr int64_t kSteps = 1 << 20;
    const auto step =
        static_cast<int64_t>(static_cast<uint64_t>(position / kSharedTileBytes) * kGolden >> 44);
    const int64_t within = bytes.size() / kSteps * step + bytes.size() % kSteps * step / kSteps;
    return (bytes.begin + within) / stretch;
  }

  int rank_count_;
  std::vector<int64_t> file_starts_ = {0};
};

// The tiles of a stored piece, each a range of its stored bytes.
class PieceTiles {
 public:
  PieceTiles(const Box& piece, DType dtype, bool is_transposed, int64_t tile_bytes)
      : is_swapped_(is_transposed && piece.shape.size() >= 2 && ElementsPerPack(dtype) == 1),
        tiling_(Swapped(piece), dtype, tile_bytes) {}

  int64_t size() const { return tiling_.size(); }
  Box operator[](int64_t index) const { return Swapped(tiling_[index]); }

 private:
  Box Swapped(Box box) const {
    if (!is_swapped_) return box;
    for (Dims* dims : {&box.offset, &box.shape}) std::swap(dims->end()[-1], dims->end()[-2]);
    return box;
  }

  bool is_swapped_;
  Tiling tiling_;
};

// What the ranks want of one stored piece or tile.
struct Interest {
  std::span<const uint32_t> shares;
  Runs ranks;
  bool is_shared = false;
  int64_t depth = 1;  // How many times the wanted parts would fill the box, rounded up.
};

class SharePlanner {
 public:
  SharePlanner(const Source& source, const Demand& demand, int rank, int rank_count)
      : source_(source), demand_(demand), rank_(rank), readers_(source, rank_count) {}

  SharePlan Plan(std::span<const Want> wants) && {
    plan_.supplies.resize(wants.size());
    size_t next = 0;
    for (size_t i = 0; i < demand_.tensors.size(); ++i) {
      for (; next < demand_.tensors[i]; ++next) position_ += source_.tensors()[next].size_bytes();
      const auto own = std::ranges::equal_range(wants, demand_.tensors[i], {}, &Want::tensor);
      if (own.empty()) continue;
      tensor_ = demand_.tensors[i];
      pattern_ = demand_.pattern_of[i];
      is_transposed_ = source_.IsTransposed(tensor_);
      PlanTensor(own, std::span(plan_.supplies).subspan(own.begin() - wants.begin(), own.size()));
    }
    std::ranges::stable_sort(plan_.tiles, {}, &SharedTile::file);
    return std::move(plan_);
  }

 private:
  const TensorInfo& info() const { return source_.tensors()[tensor_]; }
  const std::vector<Share>& shares() const { return demand_.patterns[pattern_]; }

  void PlanTensor(std::span<const Want> wants, std::span<Supply> supplies) {
    for (size_t i = 0; i < wants.size(); ++i) {
      const Box& wanted = *wants[i].box;
      Supply& supply = supplies[i];
      supply.share = std::ranges::lower_bound(shares(), wanted, {}, &Share::box) - shares().begin();
      std::vector<PiecePlace> places = source_.PlacesIn(tensor_, wanted);
      if (places.empty()) places.push_back({WholeBox(info().shape), readers_.unknown_file()});
      for (const PiecePlace& place : places) {
        Box part = Intersect(place.box, wanted).value();
        const Interest& interest = InterestIn(place.box);
        if (!interest.is_shared) {
          supply.rest.push_back(std::move(part));
          continue;
        }
        supply.shared_bytes += ByteCount(info().dtype, ElementCount(part.shape));
        const auto overlaps = [&](const Want& want) { return Overlap(*want.box, place.box); };
        if (std::ranges::none_of(wants.first(i), overlaps)) AddOwnTiles(place, interest, wants);
      }
      if (supply.shared_bytes == 0) supply.rest = {};
    }
  }

  void AddOwnTiles(const PiecePlace& place, const Interest& of_piece, std::span<const Want> wants) {
    const PieceTiles tiles(place.box, info().dtype, is_transposed_,
                           std::max(64 * kKiB, kSharedTileBytes / of_piece.depth));
    const int64_t first = FlatIndex(WholeBox(info().shape), place.box.offset);
    int64_t position = position_ + first / 8 * BitsPerElement(info().dtype);
    for (int64_t i = 0; i < tiles.size(); ++i, position += kSharedTileBytes) {
      Box tile = tiles[i];
      if (std::ranges::none_of(wants, [&](const Want& want) { return Overlap(*want.box, tile); }))
        continue;
      const Interest& interest = tiles.size() == 1 ? of_piece : InterestIn(tile);
      if (readers_.ReaderOf(place.file, position, interest.ranks) != rank_) continue;
      plan_.tiles.push_back(
          {tensor_, std::move(tile), place.file, shares().data(), interest.shares});
    }
  }

  const Interest& InterestIn(const Box& box) {
    const auto [known, is_new] =
        interests_[{pattern_, info().dtype, is_transposed_}].try_emplace(box);
    if (is_new) known->second = FindInterest(box);
    return known->second;
  }

  Interest FindInterest(const Box& box) {
    std::vector<uint32_t>& numbers = plan_.share_lists.emplace_back();
    std::vector<int64_t> ranks;
    std::vector<Box> parts;
    int64_t elements = 0;
    for (uint32_t i = 0; i < shares().size(); ++i) {
      if (!Overlap(shares()[i].box, box)) continue;
      numbers.push_back(i);
      parts.push_back(Intersect(shares()[i].box, box).value());
      elements += ElementCount(parts.back().shape);
      const Runs& audience = demand_.audiences[shares()[i].audience];
      for (int64_t member = 0; member < audience.size(); ++member)
        ranks.push_back(audience[member]);
    }
    const bool has_replicas = ranks.size() > parts.size();
    std::ranges::sort(ranks);
    ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
    return {numbers, Runs::Of(ranks),
            ranks.size() > 1 && (has_replicas || !AreCheapAndDisjoint(parts, box)),
            CeilDiv(elements, ElementCount(box.shape))};
  }

  bool AreCheapAndDisjoint(std::span<const Box> parts, const Box& stored) const {
    const auto is_cheap = [&](const Box& part) {
      return IsCheapAlone(part, stored, info().dtype, is_transposed_);
    };
    if (!std::ranges::all_of(parts, is_cheap)) return false;
    for (size_t i = 0; i < parts.size(); ++i) {
      for (const Box& other : parts.first(i)) {
        if (Overlap(parts[i], other)) return false;
      }
    }
    return true;
  }

  const Source& source_;
  const Demand& demand_;
  int rank_;
  ReaderChoice readers_;
  std::map<std::tuple<uint32_t, DType, bool>, std::map<Box, Interest>> interests_;
  SharePlan plan_;

  // These describe the tensor that is being planned.
  size_t tensor_ = 0;
  uint32_t pattern_ = 0;
  bool is_transposed_ = false;
  int64_t position_ = 0;  // The size of all tensors before it.
};

}  // namespace

SharePlan PlanShares(const Source& source, const Demand& demand, std::span<const Want> wants,
                     int rank, int rank_count) {
  return SharePlanner(source, demand, rank, rank_count).Plan(wants);
}

}  // namespace shardkeep
