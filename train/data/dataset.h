#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ckpt/context.h"

namespace shardkeep::train {

// labels[i] is what the model should predict at ids[i], or kNoLabel.
struct Sample {
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;
  std::vector<int32_t> mask;  // 0 where no token may attend. Empty if there is no such place.
};

// Numbered samples of one length, read from their files on demand.
class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual int64_t size() const = 0;

  // Throws Error, naming the file and the place, for an id outside the vocabulary or a file that
  // has changed.
  virtual Sample Get(int64_t index) const = 0;

  // Differs, as far as can be told quickly, if the samples do. It ignores the files' paths and
  // times.
  virtual uint64_t fingerprint() const = 0;
};

struct TokenizerFile {
  std::string text;    // Of a tokenizer.json.
  std::string origin;  // For messages.
};

struct DatasetOptions {
  std::string path;  // Text, .npy, or a Megatron .bin/.idx prefix or either of its files.
  int64_t seq_len = 0;
  int64_t vocab_size = 0;
  std::optional<TokenizerFile> tokenizer;  // Needed for text.
  // Text is tokenized once, into a file here that all ranks see. It is created if need be.
  std::string cache_directory;
};

// Collective. Sample i is the tokens from i · seq_len, each labelled with the next; what is left
// over at the end is not used. The rows of a two-dimensional .npy are samples by themselves if they
// have seq_len tokens, the last of which then has no label, or seq_len + 1. Throws the same Error
// on all ranks, also if there is not one sample.
std::shared_ptr<const Dataset> OpenDataset(const DatasetOptions& options, const Context& context);

// Samples [begin, end) of `dataset`.
std::shared_ptr<const Dataset> Subset(std::shared_ptr<const Dataset> dataset, int64_t begin,
                                      int64_t end);

// All ids of a text file, as transformers' tokenizer(text) gives them. Not collective.
std::vector<int32_t> TokenizeFile(const std::string& path, const TokenizerFile& tokenizer,
                                  const Context& context);

}  // namespace shardkeep::train
