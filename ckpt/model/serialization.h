// Tells cereal how to write the types of ckpt/model/. The order of the fields is part of the file
// format.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ckpt/base/archive.h"
#include "ckpt/model/box.h"
#include "ckpt/model/catalog.h"
#include "ckpt/model/copy_table.h"
#include "ckpt/model/runs.h"

namespace shardkeep {

template <typename Archive>
void serialize(Archive& archive, Box& box) {
  archive(box.offset, box.shape);
}

void save(OutputArchive& archive, const Runs& runs);
void load(InputArchive& archive, Runs& runs);

// Loading checks that references to tables and tensors resolve, but not the geometry.
void save(OutputArchive& archive, const Catalog& catalog);
void load(InputArchive& archive, Catalog& catalog);

// Returns roughly how many bytes `tensor` takes in an archive, without its attributes. It errs on
// the high side.
inline size_t RoomFor(const TensorInfo& tensor) {
  return 64 + tensor.name.size() + sizeof(int64_t) * tensor.shape.size();
}
size_t RoomFor(const Catalog& catalog);

// Is saved as `catalog` would be if its tensors had `digests`. If that is empty, they keep their
// own.
struct CatalogWithDigests {
  const Catalog& catalog;
  std::span<const uint64_t> digests;
};
void save(OutputArchive& archive, const CatalogWithDigests& given);

template <typename Archive>
void serialize(Archive& archive, DifferingBox& differing) {
  archive(differing.box, differing.holders);
}

template <typename Archive>
void serialize(Archive& archive, CopyTable& table) {
  archive(table.rank_count, table.tensors, table.objects, table.layout);
}

}  // namespace shardkeep
