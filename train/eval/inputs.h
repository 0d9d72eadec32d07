// What an evaluation runs on.
#pragma once

#include <cstdint>
#include <vector>

#include "ckpt/model/source.h"
#include "train/data/dataset.h"
#include "train/strategy/model.h"

namespace shardkeep::train {

// Both give at least one sample. They throw Error, naming the file.

// The rows of `input_ids`, with the other tensors as transformers means them for the model's task.
// Where a position predicts the next one's label and there are no labels, the ids that are not
// masked serve.
std::vector<Sample> ReadBatch(const Source& file, const Architecture& architecture);

// A text's ids in windows of at most seq_len, so that each but the first is predicted once. For
// the other tasks, the samples that a run would validate on. Not collective.
std::vector<Sample> ReadTextSamples(DatasetOptions options, Context context);

SampleSize LargestOf(const std::vector<Sample>& samples);

// Pads them all to one length, and gives them masks.
void PadAlike(std::vector<Sample>& samples, int32_t pad_id);

}  // namespace shardkeep::train
