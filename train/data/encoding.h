// Chooses how each task turns a text file into token ids.
#pragma once

#include <cstdint>
#include <vector>

#include "train/data/dataset.h"
#include "train/data/token_cache.h"

namespace shardkeep::train {

// Returns the way to tokenize `file` for the task in `options`: as prose, FASTA or pairs. The
// result borrows all three arguments. Throws Error, saying what the file is, if the task cannot use
// it.
Encoding ChooseEncoding(const ReadableFile& file, const DatasetOptions& options,
                        const Context& context);

// Returns the ids of T5's sentinels, <extra_id_0> and so on, as far as they lie in the model's
// vocabulary. If no tokenizer is given, or its kind is unsupported, they are the last 100 ids in
// descending order, not counting the 28 unused ids at the end of T5's own vocabulary.
std::vector<int32_t> SentinelsOf(const DatasetOptions& options);

}  // namespace shardkeep::train
