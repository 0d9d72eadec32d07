#include "train/data/token_dataset.h"

#include <algorithm>
#include <array>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/digest/crc64.h"
#include "train/device/ops.h"

namespace shardkeep::train {
namespace {

// Checkpoints record fingerprints, so how they are computed must stay as it is.
constexpr int64_t kProbes = 64;
constexpr int64_t kProbeTokens = 16384;

uint64_t Mix(uint64_t before, const std::array<int64_t, 3>& values) {
  return Crc64(std::as_bytes(std::span(values)), before);
}

void CheckIndex(int64_t index, int64_t size) {
  if (index < 0 || index >= size) {
    Fail(ErrorKind::kInvalidArgument, "There is no sample {} among {}.", index, size);
  }
}

class TokenDataset final : public Dataset {
 public:
  TokenDataset(TokenFile tokens, const DatasetOptions& options, FileSystem& fs)
      : tokens_(std::move(tokens)),
        fs_(fs),
        seq_len_(options.seq_len),
        vocab_size_(options.vocab_size) {
    if (tokens_.count >= seq_len_) {
      const int64_t row = tokens_.row_length;
      const bool by_row = row > 1 && (row == seq_len_ || row == seq_len_ + 1);
      stride_ = by_row ? row : seq_len_;
      span_ = by_row ? row : seq_len_ + 1;
      size_ = tokens_.count < span_ ? 0 : (tokens_.count - span_) / stride_ + 1;
    }
    if (size_ == 0) {
      Fail(ErrorKind::kInvalidArgument,
           "{}: the data has {}, but one sample needs data.seq_len = {} and one more to predict. "
           "Give more data, or lower data.seq_len.",
           options.path, Counted(tokens_.count, "token"), seq_len_);
    }
    fingerprint_ = Probe();
  }

  int64_t size() const override { return size_; }
  uint64_t fingerprint() const override { return fingerprint_; }

  Sample Get(int64_t index) const override {
    CheckIndex(index, size_);
    RequireUnwritten();
    Sample sample{.ids = tokens_.Read({index * stride_, index * stride_ + span_}, vocab_size_)};
    sample.labels.assign(sample.ids.begin() + 1, sample.ids.end());
    sample.labels.resize(seq_len_, kNoLabel);
    sample.ids.resize(seq_len_);
    return sample;
  }

 private:
  // Covers a small file wholly, and a large one evenly. On the way it finds the ids of another
  // tokenizer before any step is taken.
  uint64_t Probe() const {
    uint64_t crc = Mix(tokens_.checksum, {size_, seq_len_, stride_});
    const int64_t used = (size_ - 1) * stride_ + span_;
    const int64_t step = CeilDiv(used, kProbes);
    for (int64_t end = used; end > 0; end -= step) {
      const int64_t begin = end - std::min({end, step, kProbeTokens});
      const std::vector<int32_t> ids = tokens_.Read({begin, end}, vocab_size_);
      crc = Crc64(std::as_bytes(std::span(ids)), crc);
    }
    return crc;
  }

  // A file that was removed, or replaced by another, stays as it was for whoever has it open.
  void RequireUnwritten() const {
    const FileInfo& opened = tokens_.file->info();
    const std::optional<FileInfo> now = fs_.Stat(tokens_.file->path());
    if (now && now->inode == opened.inode &&
        (!now->IsSameVersion(opened) || now->size_bytes != opened.size_bytes)) {
      Fail(ErrorKind::kReplaced,
           "{}: the file has been written to since it was opened. Start again, and leave it as it "
           "is while it is in use.",
           tokens_.file->path());
    }
  }

  TokenFile tokens_;
  FileSystem& fs_;
  int64_t seq_len_;
  int64_t vocab_size_;
  int64_t stride_ = 0;  // Tokens from one sample to the next.
  int64_t span_ = 0;    // Tokens that a sample reads.
  int64_t size_ = 0;
  uint64_t fingerprint_ = 0;
};

class DatasetPart final : public Dataset {
 public:
  DatasetPart(std::shared_ptr<const Dataset> whole, Range samples)
      : whole_(std::move(whole)), samples_(samples) {}

  int64_t size() const override { return samples_.size(); }

  Sample Get(int64_t index) const override {
    CheckIndex(index, size());
    return whole_->Get(samples_.begin + index);
  }

  uint64_t fingerprint() const override {
    return Mix(whole_->fingerprint(), {samples_.begin, samples_.end, whole_->size()});
  }

 private:
  std::shared_ptr<const Dataset> whole_;
  Range samples_;
};

}  // namespace

std::shared_ptr<const Dataset> MakeTokenDataset(TokenFile tokens, const DatasetOptions& options,
                                                FileSystem& fs) {
  return std::make_shared<TokenDataset>(std::move(tokens), options, fs);
}

std::shared_ptr<const Dataset> Subset(std::shared_ptr<const Dataset> dataset, int64_t begin,
                                      int64_t end) {
  if (begin < 0 || end < begin || end > dataset->size()) {
    Fail(ErrorKind::kInvalidArgument, "There are no samples [{}, {}) among {}.", begin, end,
         dataset->size());
  }
  if (end - begin == dataset->size()) return dataset;
  return std::make_shared<DatasetPart>(std::move(dataset), Range{begin, end});
}

}  // namespace shardkeep::train
