// Samples for an encoder and a decoder, and JSON Lines of them.
#pragma once

#include <cstdint>
#include <vector>

#include "ckpt/context.h"
#include "train/data/dataset.h"
#include "train/data/token_sink.h"
#include "train/data/tokenizer/sentence_piece.h"

namespace shardkeep::train {

// Gives `sink` two records for each line, the source and the target, and returns the CRC of the
// file. Throws Error, naming the line, for one that is malformed or lacks either, or for no line.
uint64_t ParsePairs(const ReadableFile& file, SentencePiece& tokenizer, TokenSink& sink,
                    const Context& context);

// Ends both, and has the decoder read the target one place late.
Sample PairOf(std::vector<int32_t> source, std::vector<int32_t> target, const Task& task);

}  // namespace shardkeep::train
