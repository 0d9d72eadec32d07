// Sequences end to end, with no padding between them: the layout that is known as THD.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "ckpt/base/bytes.h"
#include "train/data/dataset.h"

namespace shardkeep::train {

struct TokenPack {
  // For each token that this rank has. A position counts from the start of the sequence.
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;
  std::vector<int32_t> positions;
  // What packs like this one have at most, as a rule. It sizes memory, and 0 is allowed.
  int64_t capacity = 0;

  // The rest describes whole sequences, however they are split.
  // 0, and then the running sums of their lengths: as they are, and with the split's padding.
  std::vector<int32_t> cu_seqlens = {0};
  std::vector<int32_t> cu_seqlens_padded = {0};
  std::vector<int32_t> mask;  // As a Sample's, by `cu_seqlens`.
  // For each sequence, its kMaskedResidue tokens over those that may be attended to.
  std::vector<float> masked_shares;

  int64_t sequences() const { return std::ssize(cu_seqlens) - 1; }
};

// Consecutive samples, which a data-parallel rank takes through the model together.
struct MicroBatch {
  int64_t first_sample = 0;  // Its number in the run.
  TokenPack tokens;
  TokenPack source;  // Has no tokens unless the samples have sources.
};

MicroBatch Pack(std::span<const Sample> samples, int64_t first_sample, SampleSize capacity = {});

// The first sample of each of up to `count` packs, and then the end of the last. Each takes the
// next of `samples` for as long as they fit the budget, which none exceeds alone.
std::vector<int64_t> CutIntoPacks(Range samples, int64_t count, int64_t budget,
                                  const std::function<int64_t(int64_t)>& length_of);

}  // namespace shardkeep::train
