#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ckpt/context.h"
#include "train/data/task.h"

namespace shardkeep::train {

// labels[i] is what the model should predict at ids[i], or kNoLabel.
struct Sample {
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;
  std::vector<int32_t> mask;  // 0 where no token may attend. Empty if there is no such place.
  // What an encoder reads, if the above are a decoder's. The mask is like the other.
  std::vector<int32_t> source;
  std::vector<int32_t> source_mask;
};

// Evaluation and validation derive their samples' keys from this, and training from the run's seed.
inline constexpr uint64_t kEvaluationSeed = UINT64_MAX;

struct SampleSize {
  int64_t ids = 0;
  int64_t source = 0;
  bool is_cropped = false;  // The data has more.
};

// Numbered samples, read from their files on demand.
class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual int64_t size() const = 0;
  // What a sample is, such as "pair".
  virtual std::string noun() const = 0;

  // `key` decides which tokens are hidden, where any are. Throws Error, naming the file and the
  // place, for an id outside the vocabulary or a file that has changed.
  virtual Sample Get(int64_t index, uint64_t key) const = 0;

  // Of what Get gives, whatever the key.
  virtual SampleSize Measure(int64_t /*index*/) const { return largest(); }
  // What the options allow a sample to have.
  virtual SampleSize largest() const = 0;

  // Differs, as far as can be told quickly, if the samples do. It ignores the files' paths and
  // times.
  virtual uint64_t fingerprint() const = 0;
};

struct TokenizerFile {
  std::string text;    // Of a tokenizer.json, or of SentencePiece's own file.
  std::string origin;  // For messages.
  bool is_json = true;
};

struct DatasetOptions {
  // Text, FASTA, JSON Lines, .npy, or a Megatron .bin/.idx prefix or either of its files.
  std::string path;
  int64_t seq_len = 0;
  int64_t vocab_size = 0;
  std::optional<TokenizerFile> tokenizer;  // Needed for text.
  // Text is tokenized once, into a file here that all ranks see. It is created if need be.
  std::string cache_directory;
  Task task;
  double mask_rate = 0.15;  // The share of the tokens that is to be predicted from the rest.
  double mean_span = 3;     // Their runs' length, for kSourceToTarget.
};

// Collective. docs/training-data.md says what samples each task makes of each kind of file. Throws
// the same Error on all ranks, also if there is not one sample.
std::shared_ptr<const Dataset> OpenDataset(const DatasetOptions& options, const Context& context);

// Samples [begin, end) of `dataset`.
std::shared_ptr<const Dataset> Subset(std::shared_ptr<const Dataset> dataset, int64_t begin,
                                      int64_t end);

// All ids of a text file, as transformers' tokenizer(text) gives them. Not collective.
std::vector<int32_t> TokenizeFile(const std::string& path, const TokenizerFile& tokenizer,
                                  const Context& context);

}  // namespace shardkeep::train
