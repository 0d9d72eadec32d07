// Encodes the plan that rank 0 sends to all others. Most tensors differ from many others only in
// the ends of their names, so the plan lists each kind of tensor once, and each name by what it
// does not share with the one before.
#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "ckpt/model/limits.h"
#include "ckpt/model/serialization.h"
#include "ckpt/plan/save_plan.h"

namespace shardkeep {
namespace {

struct CompactTensors {
  Catalog kinds;  // One tensor of each kind, without a name.
  std::vector<uint64_t> replica_table_of_kind;

  // These three have an entry for each tensor.
  std::vector<uint32_t> kind_of;
  std::vector<uint16_t> shared_bytes;  // How much of the name before starts this one.
  std::vector<uint16_t> own_bytes;     // How much of `name_ends` follows that.
  static_assert(kMaxNameBytes <= UINT16_MAX);

  std::string name_ends;
  std::map<uint64_t, uint64_t> targets;  // The index of each alias's target, by the alias's index.

  template <typename Archive>
  void serialize(Archive& archive) {
    archive(kinds, replica_table_of_kind, kind_of, shared_bytes, own_bytes, name_ends, targets);
  }
};

}  // namespace

std::string SavePlan::Serialize() const {
  // Tensors that are cut alike share their tables, so addresses tell the kinds apart.
  const auto kind_at = [&](size_t i) {
    const TensorInfo& tensor = catalog.tensors[i];
    return std::tie(replica_table_of[i], tensor.cut, catalog.owners[i], tensor.dtype, tensor.shape,
                    tensor.attributes);
  };
  std::map<decltype(kind_at(0)), uint32_t> numbers;
  CompactTensors compact;
  std::string_view previous;
  for (size_t i = 0; i < catalog.tensors.size(); ++i) {
    const TensorInfo& tensor = catalog.tensors[i];
    const auto [kind, is_new] = numbers.try_emplace(kind_at(i), numbers.size());
    if (is_new) {
      compact.kinds.tensors.push_back({.dtype = tensor.dtype,
                                       .shape = tensor.shape,
                                       .attributes = tensor.attributes,
                                       .cut = tensor.cut});
      compact.kinds.owners.push_back(catalog.owners[i]);
      compact.replica_table_of_kind.push_back(replica_table_of[i]);
    }
    compact.kind_of.push_back(kind->second);
    const size_t shared = std::ranges::mismatch(previous, tensor.name).in1 - previous.begin();
    compact.shared_bytes.push_back(shared);
    compact.own_bytes.push_back(tensor.name.size() - shared);
    compact.name_ends.append(tensor.name, shared);
    previous = tensor.name;
    if (tensor.alias_of) compact.targets[i] = catalog.IndexOf(*tensor.alias_of);
  }
  return Encode(compact, file_ranks, replica_tables, keeps_copies);
}

SavePlan SavePlan::Parse(std::string_view bytes) {
  SavePlan plan;
  CompactTensors compact;
  Decode(bytes, compact, plan.file_ranks, plan.replica_tables, plan.keeps_copies);
  std::vector<TensorInfo>& tensors = plan.catalog.tensors;
  tensors.reserve(compact.kind_of.size());
  std::string name;
  size_t used = 0;
  for (size_t i = 0; i < compact.kind_of.size(); ++i) {
    const uint32_t kind = compact.kind_of[i];
    name.resize(compact.shared_bytes.at(i));
    name.append(compact.name_ends, used, compact.own_bytes.at(i));
    used += compact.own_bytes[i];
    tensors.emplace_back(compact.kinds.tensors.at(kind)).name = name;
    plan.catalog.owners.push_back(compact.kinds.owners[kind]);
    plan.replica_table_of.push_back(compact.replica_table_of_kind.at(kind));
  }
  for (const auto& [alias, target] : compact.targets) {
    tensors.at(alias).alias_of = tensors.at(target).name;
  }
  return plan;
}

}  // namespace shardkeep
