#include "ckpt/native/format/manifest_check.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/digest/crc64.h"
#include "ckpt/model/limits.h"
#include "ckpt/native/format/shard_index.h"
#include "ckpt/plan/coverage.h"

namespace shardkeep {
namespace {

constexpr int64_t kMaxTotalBytes = int64_t{1} << 61;  // Sums of sizes cannot overflow below this.

void Require(bool holds, std::string_view name, std::string_view flaw) {
  if (!holds) Fail(ErrorKind::kCorrupt, "{} {}", Quoted(name), flaw);
}

bool Divides(const Runs& bounds, int64_t extent) {
  return bounds.size() >= 2 && bounds.IsStrictlyAscending() && bounds[0] == 0 &&
         bounds[bounds.size() - 1] == extent;
}

bool CoversExactly(const Cut& cut, const Dims& shape) {
  int64_t cells = cut.is_grid ? 1 : 0;
  if (cut.is_grid) {
    if (cut.grid.size() != shape.size()) return false;
    for (size_t d = 0; d < shape.size(); ++d) {
      if (!Divides(cut.grid[d], shape[d])) return false;
      cells *= cut.grid[d].size() - 1;
      if (cells > kMaxCells) return false;
    }
    return true;
  }
  std::vector<Box> boxes;
  for (const Cut::Region& region : cut.regions) {
    if (!FitsIn(region.box, shape) || !Divides(region.bounds, ElementCount(region.box.shape))) {
      return false;
    }
    cells += region.bounds.size() - 1;
    boxes.push_back(region.box);
  }
  return cells <= kMaxCells && !FindCoverageFlaw(shape, boxes);
}

void CheckStorage(const TensorInfo& tensor, const Runs& owners, int64_t file_count) {
  Require(CoversExactly(*tensor.cut, tensor.shape), tensor.name, "is not covered by its pieces");
  Require(owners.size() == tensor.cut->CellCount(), tensor.name, "has cells without an owner");
  for (const Runs::Run& run : owners.runs()) {
    Require(std::max(run.start, run.last()) < file_count, tensor.name, "is in an unlisted file");
  }
  if (ElementsPerPack(tensor.dtype) > 1) {
    tensor.cut->ForEachPiece(WholeBox(tensor.shape),
                             [&](int64_t, const Box& piece) { CheckBox(tensor, piece); });
  }
}

void CheckTensors(const Catalog& catalog, int64_t file_count) {
  const std::vector<TensorInfo>& tensors = catalog.tensors;
  std::set<std::tuple<const Cut*, const Runs*, DType, Dims>, std::less<>> checked;
  int64_t total_bytes = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const TensorInfo& tensor = tensors[i];
    CheckTensor(tensor);
    Require(i == 0 || tensors[i - 1].name < tensor.name, tensor.name, "is out of order");
    total_bytes += tensor.size_bytes();
    Require(total_bytes <= kMaxTotalBytes, tensor.name, "is too large");
    const Cut* const cut = tensor.cut.get();
    const Runs* const owners = catalog.owners[i].get();
    if (const auto storage = std::tie(cut, owners, tensor.dtype, tensor.shape);
        !checked.contains(storage)) {
      checked.emplace(storage);
      CheckStorage(tensor, *owners, file_count);
    }
  }
  for (const TensorInfo& alias : tensors) {
    if (!alias.alias_of) continue;
    const auto target = std::ranges::lower_bound(tensors, *alias.alias_of, {}, &TensorInfo::name);
    Require(target != tensors.end() && !target->alias_of && target->dtype == alias.dtype &&
                target->shape == alias.shape && target->digest == alias.digest,
            alias.name, "does not match the tensor that it is an alias of");
  }
}

void CheckObjects(const Manifest& manifest) {
  for (size_t i = 0; i < manifest.objects.size(); ++i) {
    const ObjectRecord& object = manifest.objects[i];
    CheckName(object.name);
    Require(i == 0 || manifest.objects[i - 1].name < object.name, object.name, "is out of order");
    Require(object.is_bytes <= 1, object.name, "has an unknown encoding");
    if (object.file == kNoFile) {
      Require(object.size_bytes == std::ssize(object.stored) &&
                  object.digest == Crc64(AsBytes(object.stored)),
              object.name, "does not match its size or digest");
    } else {
      Require(object.file >= 0 && object.file < std::ssize(manifest.shards) &&
                  object.size_bytes > 0 &&
                  object.size_bytes <= manifest.shards[object.file].size_bytes,
              object.name, "does not fit its file");
    }
  }
}

template <typename Entry>
const Entry* FindNamed(const std::vector<Entry>& entries, const std::string& name) {
  const auto found = std::ranges::lower_bound(entries, name, {}, &Entry::name);
  return found == entries.end() || found->name != name ? nullptr : &*found;
}

void CheckCopies(const Manifest& manifest) {
  constexpr std::string_view kMismatch = "is not stored as the table of copies says";
  const std::vector<TensorInfo>& tensors = manifest.catalog.tensors;
  if (!manifest.copies.empty() && manifest.copies.layout.size() != tensors.size()) {
    Fail(ErrorKind::kCorrupt, "the table of copies does not have a layout for each tensor");
  }
  for (const auto& entry : manifest.copies.tensors) {
    const std::string& name = entry.first;
    const TensorInfo* first = FindNamed(tensors, CopyName(name, 0));
    Require(first != nullptr && !first->alias_of && FindNamed(tensors, name) == nullptr &&
                !entry.second.empty(),
            name, kMismatch);
    ForEachFurtherCopy(entry.second, [&](size_t number, const Box& box, const Runs&) {
      CheckBox(*first, box);
      const TensorInfo* copy = FindNamed(tensors, CopyName(name, number));
      Require(copy != nullptr && !copy->alias_of && copy->dtype == first->dtype &&
                  copy->shape == box.shape && ElementCount(box.shape) > 0,
              name, kMismatch);
    });
  }
  for (const auto& [name, holders] : manifest.copies.objects) {
    Require(FindNamed(manifest.objects, name) == nullptr, name, kMismatch);
    for (size_t number = 0; number < holders.size(); ++number) {
      Require(FindNamed(manifest.objects, CopyName(name, number)) != nullptr, name, kMismatch);
    }
  }
}

}  // namespace

void CheckManifest(const Manifest& manifest) {
  int64_t room = kMaxTotalBytes;
  for (const ShardRecord& shard : manifest.shards) {
    if (shard.size_bytes < kShardFooterBytes || shard.size_bytes > room || shard.index_bytes <= 0 ||
        shard.index_bytes > shard.size_bytes - kShardFooterBytes) {
      Fail(ErrorKind::kCorrupt, "a shard of {} bytes cannot have an index of {}", shard.size_bytes,
           shard.index_bytes);
    }
    room -= shard.size_bytes;
  }
  CheckTensors(manifest.catalog, std::ssize(manifest.shards));
  CheckObjects(manifest);
  CheckCopies(manifest);
}

}  // namespace shardkeep
