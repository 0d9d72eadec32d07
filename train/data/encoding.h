// How each task reads a file of text.
#pragma once

#include <cstdint>
#include <vector>

#include "train/data/dataset.h"
#include "train/data/token_cache.h"

namespace shardkeep::train {

// As prose, FASTA or pairs. It borrows all its arguments. Throws Error, saying what the file is, if
// the task cannot use it.
Encoding ChooseEncoding(const ReadableFile& file, const DatasetOptions& options,
                        const Context& context);

// The tokenizer's <extra_id_0> and so on, as far as the model has them. Without a tokenizer that
// names them, the last 100 ids, downwards.
std::vector<int32_t> SentinelsOf(const DatasetOptions& options);

}  // namespace shardkeep::train
