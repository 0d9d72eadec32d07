// Reads the samples that an evaluation runs on. Both readers return at least one sample, and throw
// Error, naming the file, if it is unusable.
#pragma once

#include <cstdint>
#include <vector>

#include "ckpt/model/source.h"
#include "train/data/dataset.h"
#include "train/strategy/model.h"

namespace shardkeep::train {

// Returns a sample for each row of the tensor `input_ids` in `file`, and reads the other tensors as
// transformers means them for the model's task. If the model predicts the next token and the file
// has no `labels`, each token's label is the next id, unless either of the two is masked.
std::vector<Sample> ReadBatch(const Source& file, const Architecture& architecture);

// Returns the samples of the text at `options.path`. For next-token prediction, they are windows of
// at most `seq_len` ids, so that each id but the first is predicted once. For the other tasks, they
// are all samples of the file, masked as in validation. One rank may call this alone.
std::vector<Sample> ReadTextSamples(DatasetOptions options, Context context);

SampleSize LargestOf(const std::vector<Sample>& samples);

// Pads all `samples` to one length with `pad_id`, and gives them attention masks.
void PadAlike(std::vector<Sample>& samples, int32_t pad_id);

}  // namespace shardkeep::train
