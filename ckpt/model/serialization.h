// How cereal writes the model's types. These field orders are part of the file format.
#pragma once

#include <vector>

#include "ckpt/base/archive.h"
#include "ckpt/model/box.h"
#include "ckpt/model/catalog.h"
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

}  // namespace shardkeep
