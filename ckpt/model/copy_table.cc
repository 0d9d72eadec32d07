#include "ckpt/model/copy_table.h"

#include <algorithm>
#include <limits>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/model/serialization.h"

namespace shardkeep {

template <typename Archive>
void serialize(Archive& archive, DifferingBox& differing) {
  archive(differing.box, differing.holders);
}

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
    const int64_t place = holders[copy].Floor(rank);
    if (place >= 0 && holders[copy][place] == rank) return copy;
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

bool IsFurtherCopyName(std::string_view stored) {
  const size_t mark = stored.rfind(kCopyMark);
  return mark != std::string_view::npos &&
         ParseDecimal(stored.substr(mark + kCopyMark.size())).value_or(0) > 0;
}

std::string EncodeCopyTable(const CopyTable& table) {
  return Encode(table.rank_count, table.tensors, table.objects);
}

CopyTable DecodeCopyTable(std::string_view bytes) {
  CopyTable table;
  Decode(bytes, table.rank_count, table.tensors, table.objects);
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
