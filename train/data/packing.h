// Packs sequences end to end, with no padding between them. This layout is known as THD.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "ckpt/base/bytes.h"
#include "train/data/dataset.h"

namespace shardkeep::train {

// Several sequences end to end, or one context-parallel rank's share of them.
struct TokenPack {
  // These three have an element for each token that this rank has. A position counts from the start
  // of the token's sequence.
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;
  std::vector<int32_t> positions;
  // The most tokens that packs like this one usually have, or 0 if that is unknown. It only decides
  // how much memory is reserved.
  int64_t capacity = 0;

  // The remaining fields describe whole sequences, however they are split over ranks. These two
  // hold 0 and then the running sums of the sequences' lengths: without and with the padding that
  // context parallelism adds.
  std::vector<int32_t> cu_seqlens = {0};
  std::vector<int32_t> cu_seqlens_padded = {0};
  std::vector<int32_t> mask;  // The attention mask, laid out by `cu_seqlens`, or empty if all 1.
  // Each sequence's number of kMaskedResidue tokens, divided by its number of tokens that may be
  // attended to.
  std::vector<float> masked_shares;

  int64_t sequences() const { return std::ssize(cu_seqlens) - 1; }
};

// Consecutive samples that a data-parallel rank takes through the model together.
struct MicroBatch {
  int64_t first_sample = 0;  // The number of the first sample, counted through the whole run.
  TokenPack tokens;
  // The encoder's tokens, of which there are none unless the samples have sources.
  TokenPack source;
};

// Joins `samples` into one micro-batch, whose packs get the given `capacity`.
MicroBatch Pack(std::span<const Sample> samples, int64_t first_sample, SampleSize capacity = {});

// Divides the start of `samples` into up to `count` packs. Returns the first sample of each pack,
// and then the end of the last. A pack takes the next samples for as long as their lengths fit in
// `budget` tokens, which no single sample may exceed.
std::vector<int64_t> CutIntoPacks(Range samples, int64_t count, int64_t budget,
                                  const std::function<int64_t(int64_t)>& length_of);

}  // namespace shardkeep::train
