#include "convert/formats/megatron/legacy.h"

#include <set>
#include <utility>

#include "convert/formats/megatron/directory.h"
#include "convert/formats/megatron/legacy_optimizer.h"
#include "convert/model/megatron/weights.h"

namespace shardkeep::megatron {
namespace {

// Adds each object once. Most objects are held by several ranks, and the first rank's copy counts.
class ObjectAdder {
 public:
  explicit ObjectAdder(Assembly& assembly) : assembly_(assembly) {}

  void Add(const std::string& name, const Value& value, const RankFile& rank) {
    if (names_.insert(name).second)
      assembly_.AddObject(name, WithTensorsInline(value, rank.file, assembly_.files()));
  }

  void AddSharded(const LocalEntry& entry, const RankFile& rank) {
    Add(entry.grid.empty() ? ShardedObjectName(entry.key, {0}, {1})
                           : ShardedObjectName(entry.key, entry.position, entry.grid),
        Value::List({entry.value}), rank);
  }

 private:
  Assembly& assembly_;
  std::set<std::string> names_;
};

void AddCommonState(const LegacyRanks& checkpoint, const RankFile& rank, ObjectAdder& objects) {
  if (rank.file.root.kind() != Value::Kind::kDict) return;
  const Parallelism& sizes = checkpoint.sizes;
  for (const auto& [key, value] : rank.file.root.entries()) {
    const std::string name = KeyName(key);
    if (name == "rng_state") {
      objects.AddSharded({name, {rank.pp, rank.tp}, {sizes.pp, sizes.tp}, value}, rank);
    } else if (name != "optimizer" && !IsModelKey(name)) {
      objects.Add(name, value, rank);
    }
  }
}

}  // namespace

SourcePtr OpenLegacy(const std::string& path, const Context& context) {
  Assembly assembly(context, std::string(kFormat), path, path);
  LegacyRanks checkpoint = ReadRanks(assembly);
  NameEntries(checkpoint);
  TensorJoiner joiner(assembly, checkpoint);
  ObjectAdder objects(assembly);
  for (const RankFile& rank : checkpoint.ranks) {
    for (const LocalEntry& entry : rank.entries) {
      const StoredArray* array = rank.file.ArrayOf(&entry.value);
      if (array != nullptr && !entry.key.ends_with(kExtraState)) {
        joiner.Add(rank, entry, *array);
      } else {
        objects.AddSharded(entry, rank);
      }
    }
    AddCommonState(checkpoint, rank, objects);
  }
  AddLegacyOptimizer(assembly, checkpoint, joiner);
  joiner.Finish();
  assembly.AddSideFiles();
  return std::move(assembly).Finish();
}

}  // namespace shardkeep::megatron
