// Reads pairs of a source and a target from JSON Lines, and makes samples of them for a model with
// an encoder and a decoder.
#pragma once

#include <cstdint>
#include <vector>

#include "ckpt/context.h"
#include "train/data/dataset.h"
#include "train/data/token_sink.h"
#include "train/data/tokenizer/sentence_piece.h"

namespace shardkeep::train {

// Gives `sink` two records for each non-blank line of `file`, the source and the target, and
// returns the CRC of the file. Throws Error, naming the line, if a line is malformed or lacks
// either text, or if the file is empty.
uint64_t ParsePairs(const ReadableFile& file, SentencePiece& tokenizer, TokenSink& sink,
                    const Context& context);

// Returns the sample for one pair. It appends the end token to `source` and to `target`, which
// becomes the labels. The decoder's input is the start token followed by `target`.
Sample PairOf(std::vector<int32_t> source, std::vector<int32_t> target, const Task& task);

}  // namespace shardkeep::train
