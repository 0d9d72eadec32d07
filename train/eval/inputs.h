// What an evaluation runs on.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ckpt/model/source.h"
#include "train/data/dataset.h"
#include "train/strategy/model.h"

namespace shardkeep::train {

// Both give at least one sample, and all of one length. They throw Error, naming the file.

// The rows of `input_ids`, with `labels` and `attention_mask` as transformers means them: a
// position predicts the next one's label. Without labels, the ids that are not masked serve.
std::vector<Sample> ReadBatch(const Source& file, const Architecture::Limits& limits);

// A text's ids in windows of at most `seq_len`, so that each but the first is predicted once.
std::vector<Sample> CutIntoWindows(const std::vector<int32_t>& ids, int64_t seq_len,
                                   const Architecture::Limits& limits, const std::string& origin);

}  // namespace shardkeep::train
