#include "convert/formats/megatron/legacy_tensors.h"

#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/model/limits.h"
#include "ckpt/model/tiling.h"
#include "convert/model/megatron/weights.h"

namespace shardkeep::megatron {
namespace {

// Returns the shape of the whole tensor of which each of `tp` ranks has a part of the shape
// `local`, or nothing if there can be no such tensor.
std::optional<Dims> GlobalShape(const LocalEntry& entry, Dims local, TpCut cut, int64_t tp) {
  if (tp > 1 && cut != TpCut::kNone) {
    const size_t dim = cut == TpCut::kColumns ? 1 : 0;
    if (dim >= local.size() || local[dim] > kMaxElements / tp) return std::nullopt;
    local[dim] *= tp;
  }
  local.insert(local.begin(), entry.grid.begin(), entry.grid.end());
  return local;
}

StoredArray WithLeadingDims(StoredArray array, size_t count) {
  array.shape.insert(array.shape.begin(), count, 1);
  array.strides.insert(array.strides.begin(), count, 0);
  return array;
}

bool StartAlike(const StoredArray& a, const StoredArray& b, const FileSet& files) {
  if (a.dtype != b.dtype || a.shape != b.shape) return false;
  const Tiling tiles(WholeBox(a.shape), a.dtype, kMiB);
  return tiles.size() == 0 ||
         files.ReadBytes(Slice(a, tiles[0])) == files.ReadBytes(Slice(b, tiles[0]));
}

}  // namespace

TensorJoiner::TensorJoiner(Assembly& assembly, const LegacyRanks& checkpoint)
    : assembly_(assembly), tp_(checkpoint.sizes.tp) {
  for (const RankFile& rank : checkpoint.ranks) {
    for (const LocalEntry& entry : rank.entries) {
      if (const StoredArray* array = rank.file.ArrayOf(&entry.value))
        local_shapes_.emplace(entry.key, array->shape);
    }
  }
}

bool TensorJoiner::IsGated(const LocalEntry& entry, const StoredArray& array) const {
  const std::optional<std::string> key = SecondLayerKey(entry.key);
  const auto second = key ? local_shapes_.find(*key) : local_shapes_.end();
  return second != local_shapes_.end() && !second->second.empty() && !array.shape.empty() &&
         array.shape[0] == 2 * second->second.back();
}

void TensorJoiner::Add(const RankFile& rank, const LocalEntry& entry, const StoredArray& array,
                       const std::string& prefix) {
  const std::string name = prefix + entry.key;
  const TpCut cut = TpCutOf(WeightKey(entry.key));
  if (cut == TpCut::kUnknown && prefix.empty()) {
    // Pipeline and expert ranks may use one name for different tensors.
    const auto [first, is_new] = first_copies_.emplace(std::pair(name, entry.position), array);
    if (tp_ > 1 || (!is_new && !StartAlike(first->second, array, assembly_.files())))
      unknown_.insert(entry.key);
  }
  if (unknown_.contains(entry.key)) {
    tensors_[name].key = entry.key;
    return;
  }
  const std::optional<Dims> shape = GlobalShape(entry, array.shape, cut, tp_);
  Tensor& tensor =
      tensors_.try_emplace(name, Tensor{entry.key, array.dtype, shape.value_or(Dims()), {}, {}})
          .first->second;
  if (shape != tensor.shape || array.dtype != tensor.dtype) {
    Fail(ErrorKind::kCorrupt,
         "{}: its part of {} is {} {}, which does not fit the other parts. Copy it again.",
         rank.file.path, Quoted(name), DTypeName(array.dtype), FormatShape(array.shape));
  }
  if (ElementCount(array.shape) == 0) return;
  const StoredArray local = WithLeadingDims(array, entry.position.size());
  Box part = WholeBox(local.shape);
  for (const Box& box :
       RankBoxes(tensor.shape, entry.position, cut, IsGated(entry, array), tp_, rank.tp)) {
    part.shape = box.shape;
    const StoredArray slice = Slice(local, part);
    const auto [known, is_new] = tensor.chunks.emplace(box, slice);
    if (!is_new && prefix.empty() && known->second != slice)
      tensor.replicas.push_back({box, slice});
    // The next box is the other half of a gated layer.
    if (const size_t rows = entry.position.size(); rows < part.shape.size())
      part.offset[rows] += box.shape[rows];
  }
}

void TensorJoiner::Finish() {
  for (auto& [name, tensor] : tensors_) {
    if (unknown_.contains(tensor.key)) {
      assembly_.LeaveOut(name, "the files do not say how the ranks share it");
      continue;
    }
    std::vector<Chunk> chunks;
    chunks.reserve(tensor.chunks.size());
    for (const auto& [box, array] : tensor.chunks) chunks.push_back({box, array});
    assembly_.AddTensor(name, tensor.dtype, tensor.shape, std::move(chunks));
    for (Chunk& replica : tensor.replicas) assembly_.AddReplica(name, std::move(replica));
  }
}

}  // namespace shardkeep::megatron
