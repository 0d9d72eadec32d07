#include "ckpt/model/copy_table.h"

#include <algorithm>
#include <limits>

#include "ckpt/base/fail.h"
#include "ckpt/base/mix_bits.h"
#include "ckpt/base/text.h"
#include "ckpt/model/serialization.h"

namespace shardkeep {

namespace {

constexpr std::string_view kCopyMark = "@copy";

void CheckHolders(const std::string& name, const CopyHolders& holders, int64_t rank_count) {
  const auto is_valid = [&](const Runs& ranks) {
    return ranks.size() > 0 && ranks.IsStrictlyAscending() && ranks[ranks.size() - 1] < rank_count;
  };
  if (holders.size() < 2 || !std::ranges::all_of(holders, is_valid)) {
    Fail(ErrorKind::kCorrupt, "the ranks that held the copies of {} are not valid", Quoted(name));
  }
}

}  // namespace

std::optional<size_t> CopyHeldBy(const CopyHolders& holders, int rank) {
  for (size_t copy = 0; copy < holders.size(); ++copy) {
    if (holders[copy].Contains(rank)) return copy;
  }
  return std::nullopt;
}

std::vector<std::string> CopyTable::Names() const {
  std::vector<std::string> names;
  names.reserve(tensors.size() + objects.size());
  for (const auto& [name, boxes] : tensors) names.push_back(name);
  for (const auto& [name, holders] : objects) names.push_back(name);
  return names;
}

std::string CopyName(std::string_view name, size_t number) {
  return fmt::format("{}{}{}", name, kCopyMark, number);
}

std::string_view WithoutCopyNumber(std::string_view stored) {
  const size_t mark = stored.rfind(kCopyMark);
  const bool is_copy =
      mark != std::string_view::npos && ParseDecimal(stored.substr(mark + kCopyMark.size()));
  return is_copy ? stored.substr(0, mark) : stored;
}

bool IsFurtherCopyName(std::string_view stored) {
  const std::string_view name = WithoutCopyNumber(stored);
  return name != stored && CopyName(name, 0) != stored;
}

uint64_t LayoutTerm(int rank, const Box& box, const Dims& shape) {
  if (box.shape == shape) return 0;
  uint64_t term = MixBits(rank + 1);
  for (const Dims* numbers : {&box.offset, &box.shape}) {
    for (const int64_t number : *numbers) term = MixBits(term + number + 1);
  }
  return term;
}

std::string EncodeCopyTable(const CopyTable& table) { return Encode(table); }

CopyTable DecodeCopyTable(std::string_view bytes) {
  CopyTable table;
  Decode(bytes, table);
  if (table.rank_count < 1 || table.rank_count > std::numeric_limits<int>::max()) {
    Fail(ErrorKind::kCorrupt, "copies cannot have been saved by {} ranks", table.rank_count);
  }
  for (const auto& [name, boxes] : table.tensors) {
    for (const DifferingBox& each : boxes) CheckHolders(name, each.holders, table.rank_count);
  }
  for (const auto& [name, holders] : table.objects) CheckHolders(name, holders, table.rank_count);
  return table;
}

}  // namespace shardkeep
