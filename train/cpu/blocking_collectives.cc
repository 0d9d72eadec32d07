#include "train/cpu/blocking_collectives.h"

#include <algorithm>
#include <utility>

#include "ckpt/base/bytes.h"
#include "train/cpu/ordered_sum.h"

namespace shardkeep::train {
namespace {

using Bytes = BlockingCollectives::Bytes;

constexpr int64_t kScratchBytes = 4 * kMiB;
constexpr int64_t kSmallestPiece = 4 * kKiB;
// A piece of this size is still in the cache when it is added.
constexpr int64_t kLargestPiece = kMiB;
// An all-reduce takes one round of messages if a rank then receives no more bytes than this. A
// second round would cost more than it saves.
constexpr size_t kOneRoundBytes = 64 * kKiB;

// Returns the part of the range [at, at + count) that lies within `bytes`.
Bytes Slice(Bytes bytes, size_t at, size_t count) {
  at = std::min(at, bytes.size());
  return bytes.subspan(at, std::min(count, bytes.size() - at));
}

}  // namespace

BlockingCollectives::BlockingCollectives(std::unique_ptr<PeerChannel> channel, Timeout timeout)
    : channel_(std::move(channel)),
      timeout_(timeout),
      rank_(channel_->rank()),
      size_(channel_->size()),
      piece_bytes_(std::clamp(RoundDown(kScratchBytes / (channel_->size() - 1), kSmallestPiece),
                              kSmallestPiece, kLargestPiece)),
      terms_(size_) {}

void BlockingCollectives::AllReduce(DType dtype, Bytes x) {
  // With two ranks, one round of messages moves no more bytes than two rounds do.
  if (size_ == 2 || x.size() * (size_ - 1) <= kOneRoundBytes) {
    for (size_t at = 0; at < x.size(); at += piece_bytes_) {
      const Bytes piece = Slice(x, at, piece_bytes_);
      Reduce(dtype, [&](int) { return piece; }, piece);
    }
    return;
  }
  for (size_t at = 0; at < x.size(); at += size_ * piece_bytes_) {
    const Bytes chunk = Slice(x, at, size_ * piece_bytes_);
    const size_t share = sizeof(double) * CeilDiv(chunk.size(), size_ * sizeof(double));
    const PieceOf piece_of = [&](int rank) { return Slice(chunk, rank * share, share); };
    const Bytes mine = piece_of(channel_->rank());
    Reduce(dtype, piece_of, mine);
    Share(mine, piece_of);
  }
}

void BlockingCollectives::ReduceScatter(DType dtype, Bytes whole, Bytes part) {
  for (size_t at = 0; at < part.size(); at += piece_bytes_) {
    const Bytes sum = Slice(part, at, piece_bytes_);
    Reduce(
        dtype, [&](int rank) { return whole.subspan(rank * part.size() + at, sum.size()); }, sum);
  }
}

void BlockingCollectives::AllGather(Bytes part, Bytes whole) {
  const Bytes place = whole.subspan(rank_ * part.size(), part.size());
  for (size_t at = 0; at < part.size(); at += kScratchBytes) {
    const Bytes mine = Slice(part, at, kScratchBytes);
    Share(mine, [&](int rank) { return whole.subspan(rank * part.size() + at, mine.size()); });
    if (place.data() != part.data()) std::ranges::copy(mine, &place[at]);
  }
}

void BlockingCollectives::Send(Bytes x, int to) {
  const Outgoing send{to, x};
  channel_->Exchange({&send, 1}, {}, timeout_);
}

void BlockingCollectives::Receive(Bytes x, int from) {
  const Incoming receive{from, x};
  channel_->Exchange({}, {&receive, 1}, timeout_);
}

void BlockingCollectives::Reduce(DType dtype, const PieceOf& piece_of, Bytes sum) {
  if (const size_t needed = (size_ - 1) * sum.size(); scratch_.size() < needed) {
    scratch_ = std::vector<std::byte>(needed);
  }
  const PieceOf term_of = [&](size_t rank) {
    if (rank == rank_) return piece_of(channel_->rank());
    return Bytes(scratch_).subspan((rank < rank_ ? rank : rank - 1) * sum.size(), sum.size());
  };
  Exchange(piece_of, term_of);
  for (int rank = 0; rank < channel_->size(); ++rank) terms_[rank] = term_of(rank).data();
  OrderedSum(dtype, terms_, sum);
}

void BlockingCollectives::Share(Bytes mine, const PieceOf& piece_of) {
  Exchange([&](int) { return mine; }, piece_of);
}

void BlockingCollectives::Exchange(const PieceOf& sent_to, const PieceOf& received_from) {
  sends_.clear();
  receives_.clear();
  // Each rank starts with a different peer, so that they do not all send to the same rank at once.
  for (size_t step = 1; step < size_; ++step) {
    const auto to = static_cast<int>((rank_ + step) % size_);
    const auto from = static_cast<int>((rank_ + size_ - step) % size_);
    sends_.push_back({to, sent_to(to)});
    receives_.push_back({from, received_from(from)});
  }
  channel_->Exchange(sends_, receives_, timeout_);
}

}  // namespace shardkeep::train
