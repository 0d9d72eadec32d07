// Looks for signs that a directory of DCP's sharded safetensors has lost a file. Slices that leave
// a gap show that by themselves, but without its last rank a tensor only looks smaller.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "ckpt/io/file_system.h"
#include "ckpt/model/box.h"
#include "ckpt/model/dtype.h"
#include "convert/paths/weight_index.h"

namespace shardkeep {

// The fields of "shard-<rank>-model-<number>-of-<count>.safetensors". Both count from 1.
struct RankFileName {
  int64_t rank = 0;
  int64_t number = 0;
  int64_t count = 0;
};

struct SlicedTensor {
  DType dtype = DType::kU8;
  Dims shape;               // The shape of all its slices together.
  std::vector<Box> boxes;   // Its slices, including empty ones.
  std::set<int64_t> ranks;  // The ranks that hold the slices.
  int64_t number = 0;       // The number in the names of the slices' files.
};

struct SlicedSave {
  std::vector<RankFileName> files;
  std::map<std::string, SlicedTensor> tensors;
};

// What other files say about the model.
struct SaveEvidence {
  std::optional<WeightIndex> index;
  std::map<std::string, int64_t> sizes;  // From config.json, such as "hidden_size".
};

// Reads the index and the configuration from the first of `directories` that has each.
SaveEvidence ReadSaveEvidence(FileSystem& fs, const std::vector<std::string>& directories);

// Returns a clause that says what suggests a lost file, or nothing. Does no I/O.
std::optional<std::string> FindSignOfLostFile(const SlicedSave& save, const SaveEvidence& evidence);

}  // namespace shardkeep
