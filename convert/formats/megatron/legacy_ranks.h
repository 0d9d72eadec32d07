// The files of the legacy layout, with each entry's place in the whole model.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "convert/containers/stored/assembly.h"
#include "convert/containers/torch/torch_file.h"
#include "convert/model/megatron/arguments.h"

namespace shardkeep::megatron {

// A tensor or an extra state of one rank.
struct LocalEntry {
  std::string key;  // As in torch_dist.
  Dims position;    // Its layer and its expert, as far as those are stacked.
  Dims grid;        // How many of those there are.
  Value value;
};

struct RankFile {
  int64_t tp = 0;
  int64_t pp = 0;
  int64_t ep = 0;
  std::string directory;
  TorchFile file;
  std::vector<LocalEntry> entries;  // Of all its virtual stages, in the order of registration.
};

struct LegacyRanks {
  Value args;
  Parallelism sizes;
  std::vector<RankFile> ranks;  // The first stage's come first.
};

// Throws Error (kCorrupt) unless the ranks are exactly those that the arguments call for.
LegacyRanks ReadRanks(Assembly& assembly);

// Fills in the entries of every rank.
void NameEntries(LegacyRanks& checkpoint);

}  // namespace shardkeep::megatron
