// Span corruption, which is how T5 learns from plain text. Each masked span is replaced by a
// sentinel token in the source, and the target lists the spans, each after its sentinel.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "train/data/dataset.h"

namespace shardkeep::train {

class SpanCorruption {
 public:
  // Chooses the longest window, of at most `tokens` tokens, whose source and target both fit in
  // `options.seq_len`. `sentinels` are in the order of their use. Throws Error (kInvalidArgument)
  // if there are too few sentinels, or if no window fits.
  SpanCorruption(const DatasetOptions& options, int64_t tokens, std::vector<int32_t> sentinels);

  int64_t window() const { return counts_.window; }
  SampleSize size() const { return counts_.size(); }

  // Returns the sample for `ids`, which are one window, with spans that the random `key` chooses.
  // Every way to place the spans is equally likely. As in T5, the window ends with a masked span.
  Sample Apply(std::span<const int32_t> ids, uint64_t key) const;

 private:
  struct Counts {
    int64_t window = 0;
    int64_t hidden = 0;
    int64_t spans = 0;

    SampleSize size() const { return {hidden + spans + 1, window - hidden + spans + 1}; }
  };

  static Counts CountsFor(int64_t window, const DatasetOptions& options);

  Task task_;
  std::vector<int32_t> sentinels_;
  Counts counts_;
};

}  // namespace shardkeep::train
