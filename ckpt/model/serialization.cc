#include "ckpt/model/serialization.h"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"

namespace shardkeep {

template <typename Archive>
void serialize(Archive& archive, Runs::Run& run) {
  archive(run.start, run.step, run.count);
}

template <typename Archive>
void serialize(Archive& archive, Cut::Region& region) {
  archive(region.box, region.bounds);
}

namespace {

constexpr uint8_t kGridCut = 0;
constexpr uint8_t kRegionCut = 1;
constexpr int64_t kNotAnAlias = -1;

struct CutRecord {
  Cut cut;

  template <typename Archive>
  void serialize(Archive& archive) {
    uint8_t kind = cut.is_grid ? kGridCut : kRegionCut;
    archive(kind);
    if (kind > kRegionCut) Fail(ErrorKind::kCorrupt, "a cut is of the unknown kind {}", kind);
    cut.is_grid = kind == kGridCut;
    cut.is_grid ? archive(cut.grid) : archive(cut.regions);
  }
};

struct TensorRecord {
  std::string name;
  uint8_t dtype = 0;
  Dims shape;
  Attributes attributes;
  uint64_t digest = 0;
  int64_t alias_of = kNotAnAlias;
  uint64_t cut = 0;
  uint64_t owners = 0;

  template <typename Archive>
  void serialize(Archive& archive) {
    archive(name, dtype, shape, attributes, digest, alias_of, cut, owners);
  }
};

// Numbers distinct values in order of first appearance.
template <typename T, typename Record = T>
struct Table {
  std::vector<Record> records;
  std::map<std::reference_wrapper<const T>, uint64_t, std::less<T>> numbers;
  // Most tensors share their value with others, which spares the comparison of its contents.
  std::unordered_map<const T*, uint64_t> by_address;

  uint64_t NumberOf(const T& value) {
    const auto [known, is_unseen] = by_address.try_emplace(&value);
    if (!is_unseen) return known->second;
    const auto [entry, is_new] = numbers.try_emplace(value, records.size());
    if (is_new) records.push_back(Record{value});
    return known->second = entry->second;
  }
};

}  // namespace

void save(OutputArchive& archive, const Runs& runs) { archive(runs.runs()); }

void load(InputArchive& archive, Runs& runs) {
  std::vector<Runs::Run> stored;
  archive(stored);
  runs = Runs(std::move(stored));
}

size_t RoomFor(const Catalog& catalog) {
  size_t bytes = 0;
  for (const TensorInfo& tensor : catalog.tensors) bytes += RoomFor(tensor);
  return bytes;
}

void save(OutputArchive& archive, const Catalog& catalog) {
  save(archive, CatalogWithDigests{catalog});
}

void save(OutputArchive& archive, const CatalogWithDigests& given) {
  const auto& [catalog, digests] = given;
  Table<Cut, CutRecord> cuts;
  Table<Runs> owners;
  std::vector<std::pair<uint64_t, uint64_t>> numbers;
  numbers.reserve(catalog.tensors.size());
  for (size_t i = 0; i < catalog.tensors.size(); ++i) {
    numbers.emplace_back(cuts.NumberOf(*catalog.tensors[i].cut),
                         owners.NumberOf(*catalog.owners[i]));
  }
  archive(cuts.records, owners.records, uint64_t{catalog.tensors.size()});
  for (size_t i = 0; i < catalog.tensors.size(); ++i) {
    const TensorInfo& tensor = catalog.tensors[i];
    const int64_t alias_of =
        tensor.alias_of ? static_cast<int64_t>(catalog.IndexOf(*tensor.alias_of)) : kNotAnAlias;
    archive(tensor.name, static_cast<uint8_t>(tensor.dtype), tensor.shape, tensor.attributes,
            digests.empty() ? tensor.digest.value_or(0) : digests[i], alias_of, numbers[i].first,
            numbers[i].second);
  }
}

void load(InputArchive& archive, Catalog& catalog) {
  std::vector<CutRecord> cut_records;
  std::vector<Runs> owner_records;
  cereal::size_type count = 0;
  archive(cut_records, owner_records, cereal::make_size_tag(count));

  std::vector<std::shared_ptr<const Cut>> cuts;
  cuts.reserve(cut_records.size());
  for (CutRecord& record : cut_records)
    cuts.push_back(std::make_shared<Cut>(std::move(record.cut)));
  std::vector<std::shared_ptr<const Runs>> owners;
  owners.reserve(owner_records.size());
  for (Runs& record : owner_records) owners.push_back(std::make_shared<Runs>(std::move(record)));

  catalog = {};
  catalog.tensors.reserve(count);
  catalog.owners.reserve(count);
  std::vector<std::pair<size_t, size_t>> aliases;
  for (size_t i = 0; i < count; ++i) {
    TensorRecord record;
    archive(record);
    if (record.dtype >= kDTypeCount || record.cut >= cuts.size() ||
        record.owners >= owners.size() || record.alias_of < kNotAnAlias ||
        std::cmp_greater_equal(record.alias_of, count)) {
      Fail(ErrorKind::kCorrupt, "tensor {} refers to a dtype, table or tensor that does not exist",
           Quoted(record.name));
    }
    catalog.tensors.push_back({std::move(record.name), static_cast<DType>(record.dtype),
                               std::move(record.shape), std::move(record.attributes), std::nullopt,
                               record.digest, cuts[record.cut]});
    catalog.owners.push_back(owners[record.owners]);
    if (record.alias_of != kNotAnAlias) aliases.emplace_back(i, record.alias_of);
  }
  for (const auto& [alias, target] : aliases) {
    catalog.tensors[alias].alias_of = catalog.tensors[target].name;
  }
}

}  // namespace shardkeep
