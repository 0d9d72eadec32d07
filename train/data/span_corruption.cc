#include "train/data/span_corruption.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "train/data/pairs.h"
#include "train/device/philox.h"

namespace shardkeep::train {
namespace {

// Returns `count` random positive lengths that add up to `total`. The places to cut at are chosen
// by selection sampling.
std::vector<int64_t> RandomLengths(int64_t total, int64_t count, uint64_t key, uint32_t stream) {
  std::vector<int64_t> lengths = {1};
  for (int64_t gaps = total - 1; gaps > 0; --gaps) {
    const int64_t draw = Philox(key, {static_cast<uint32_t>(gaps), stream})[0];
    if ((draw * gaps >> 32) < count - std::ssize(lengths)) lengths.push_back(0);
    ++lengths.back();
  }
  return lengths;
}

}  // namespace

// Returns how many tokens and spans of `window` are masked. Halves are rounded to the even
// neighbour, as in T5's own code.
SpanCorruption::Counts SpanCorruption::CountsFor(int64_t window, const DatasetOptions& options) {
  const int64_t hidden = std::clamp<int64_t>(
      std::llrint(static_cast<double>(window) * options.mask_rate), 1, window - 1);
  return {window, hidden,
          std::clamp<int64_t>(std::llrint(static_cast<double>(hidden) / options.mean_span), 1,
                              std::min(hidden, window - hidden))};
}

SpanCorruption::SpanCorruption(const DatasetOptions& options, int64_t tokens,
                               std::vector<int32_t> sentinels)
    : task_(options.task), sentinels_(std::move(sentinels)) {
  if (tokens < 2) {
    Fail(ErrorKind::kInvalidArgument, "{}: it has {}, and a sample needs two. Give a longer text.",
         options.path, Counted(tokens, "token"));
  }
  int64_t longest_with_sentinels = 0;
  for (int64_t window = 2; window <= tokens; ++window) {
    const Counts counts = CountsFor(window, options);
    const int64_t length = std::max(counts.size().ids, counts.size().source);
    if (length > options.seq_len) break;
    counts_ = counts;
    if (counts.spans <= std::ssize(sentinels_)) longest_with_sentinels = length;
  }
  if (counts_.window == 0) {
    Fail(ErrorKind::kInvalidArgument,
         "{}: a sample of {} has no room for a span. The sequence length must be at least 3.",
         options.path, Counted(options.seq_len, "token"));
  }
  if (counts_.spans <= std::ssize(sentinels_)) return;
  Fail(ErrorKind::kInvalidArgument, "{}: a sample of {} has {}, but the model has only {}. {}.",
       options.path, Counted(options.seq_len, "token"), Counted(counts_.spans, "span"),
       Counted(std::ssize(sentinels_), "sentinel"),
       sentinels_.empty()
           ? "Its vocabulary must go on after the tokenizer's pieces, with <extra_id_0> and so on"
           : fmt::format("Lower the sequence length to {}", longest_with_sentinels));
}

Sample SpanCorruption::Apply(std::span<const int32_t> ids, uint64_t key) const {
  const auto [window, hidden, spans] = counts_;
  const std::vector<int64_t> shown_lengths = RandomLengths(window - hidden, spans, key, 0);
  const std::vector<int64_t> hidden_lengths = RandomLengths(hidden, spans, key, 1);
  const auto move_to = [&](std::vector<int32_t>& to, int64_t count) {
    to.insert(to.end(), ids.begin(), ids.begin() + count);
    ids = ids.subspan(count);
  };
  std::vector<int32_t> source;
  std::vector<int32_t> target;
  for (int64_t i = 0; i < spans; ++i) {
    move_to(source, shown_lengths[i]);
    source.push_back(sentinels_[i]);
    target.push_back(sentinels_[i]);
    move_to(target, hidden_lengths[i]);
  }
  return PairOf(std::move(source), std::move(target), task_);
}

}  // namespace shardkeep::train
