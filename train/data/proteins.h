// Protein data for ESM-2: its vocabulary, the FASTA parser, and the masking of residues.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/context.h"
#include "train/data/dataset.h"
#include "train/data/token_sink.h"

namespace shardkeep::train {

enum ProteinToken : int32_t {  // NOLINT(performance-enum-size): they are ids among others.
  kProteinStart = 0,
  kProteinPad = 1,
  kProteinEnd = 2,
  kUnknownResidue = 3,
  kFirstResidue = 4,
  kMaskedResidue = 32,
};
inline constexpr std::string_view kResidueLetters = "LAGVSERTIDPKQNFYMHWCXBUZO.-";
inline constexpr int32_t kProteinTokens = 33;

// Returns the contents of ESM-2's vocab.txt, with a line for each token, as transformers' tokenizer
// reads it.
std::string ProteinVocabularyFile();

// Gives `sink` the residues of each record in `file`, and returns the CRC of the file. Throws
// Error, naming the line, for an empty file, a record without a sequence, or text that is no part
// of a record.
uint64_t ParseFasta(const ReadableFile& file, TokenSink& sink, const Context& context);

// Returns a sample for masked language modelling. It labels each token of `ids` that is not a
// special one with probability `rate`, and then replaces 80% of those by the mask and 10% by a
// random token. What happens to a token depends only on `key` and its position.
Sample MaskResidues(std::vector<int32_t> ids, double rate, uint64_t key);

}  // namespace shardkeep::train
