// Reads the ranks' files of Megatron's legacy layout, and places each entry in the whole model.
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
  std::string key;  // The entry's key, as torch_dist names it.
  Dims position;    // The indices of the entry's layer and expert, as far as those are stacked.
  Dims grid;        // The number of layers and experts, for each index in `position`.
  Value value;
};

struct RankFile {
  int64_t tp = 0;
  int64_t pp = 0;
  int64_t ep = 0;
  std::string directory;
  TorchFile file;
  // The entries of all the rank's virtual stages, in the order in which they were registered.
  std::vector<LocalEntry> entries;
};

struct LegacyRanks {
  Value args;
  Parallelism sizes;
  std::vector<RankFile> ranks;  // The ranks of the first pipeline stage come first.
};

// Parses the file of each rank in the directory of `assembly`, and leaves their `entries` empty.
// Throws Error (kCorrupt) unless the ranks are exactly those that the arguments call for.
LegacyRanks ReadRanks(Assembly& assembly);

// Fills in the `entries` of every rank of `checkpoint` from the model in its file.
void NameEntries(LegacyRanks& checkpoint);

}  // namespace shardkeep::megatron
