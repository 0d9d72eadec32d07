#include "train/data/packing.h"

#include <algorithm>

#include "train/data/proteins.h"
#include "train/device/ops.h"

namespace shardkeep::train {
namespace {

void Append(std::span<const int32_t> ids, std::span<const int32_t> labels,
            std::span<const int32_t> mask, TokenPack& pack) {
  for (int32_t i = 0; i < std::ssize(ids); ++i) {
    pack.ids.push_back(ids[i]);
    pack.labels.push_back(labels.empty() ? kNoLabel : labels[i]);
    pack.positions.push_back(i);
    pack.mask.push_back(mask.empty() ? 1 : mask[i]);
  }
  pack.cu_seqlens.push_back(static_cast<int32_t>(pack.ids.size()));
  pack.cu_seqlens_padded.push_back(pack.cu_seqlens.back());
  const int64_t visible = std::max<int64_t>(std::ssize(ids) - std::ranges::count(mask, 0), 1);
  pack.masked_shares.push_back(static_cast<float>(std::ranges::count(ids, kMaskedResidue)) /
                               static_cast<float>(visible));
}

}  // namespace

MicroBatch Pack(std::span<const Sample> samples, int64_t first_sample, SampleSize capacity) {
  MicroBatch batch{first_sample, {.capacity = capacity.ids}, {.capacity = capacity.source}};
  for (const Sample& sample : samples) {
    Append(sample.ids, sample.labels, sample.mask, batch.tokens);
    Append(sample.source, {}, sample.source_mask, batch.source);
  }
  for (TokenPack* pack : {&batch.tokens, &batch.source}) {
    if (std::ranges::count(pack->mask, 0) == 0) pack->mask.clear();
  }
  return batch;
}

std::vector<int64_t> CutIntoPacks(Range samples, int64_t count, int64_t budget,
                                  const std::function<int64_t(int64_t)>& length_of) {
  std::vector<int64_t> cuts = {samples.begin};
  int64_t tokens = 0;
  for (int64_t next = samples.begin; next < samples.end; ++next) {
    const int64_t length = length_of(next);
    if (tokens + length > budget) {
      cuts.push_back(next);
      if (std::ssize(cuts) > count) return cuts;
      tokens = 0;
    }
    tokens += length;
  }
  if (!samples.empty()) cuts.push_back(samples.end);
  return cuts;
}

}  // namespace shardkeep::train
