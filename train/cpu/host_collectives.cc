#include "train/cpu/host_collectives.h"

#include <algorithm>
#include <optional>

#include "ckpt/base/fail.h"
#include "train/cpu/blocking_collectives.h"
#include "train/cpu/call_queue.h"

namespace shardkeep::train {
namespace {

using Bytes = BlockingCollectives::Bytes;

Bytes BytesOf(const Matrix& x) {
  if (!x.is_dense()) {
    Fail(ErrorKind::kInvalidArgument,
         "only dense matrices travel between ranks, but rows of {} elements are {} apart.",
         x.columns, x.stride);
  }
  return {static_cast<std::byte*>(x.data), static_cast<size_t>(x.size_bytes())};
}

DType SummableType(const Matrix& x) {
  if (x.dtype != DType::kF32 && x.dtype != DType::kBF16 && x.dtype != DType::kF64) {
    Fail(ErrorKind::kInvalidArgument, "cannot sum {} over ranks, only F32, BF16 and F64.",
         DTypeName(x.dtype));
  }
  return x.dtype;
}

class HostCollectives final : public Collectives {
 public:
  HostCollectives(Communicator& group, Timeout timeout) : rank_(group.rank()), size_(group.size()) {
    if (size_ == 1) return;
    ranks_.emplace(group.OpenChannel(timeout), timeout);
    queue_.emplace([this] { ranks_->Cancel(); });
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  Ticket AllReduce(const Matrix& x) override {
    const DType dtype = SummableType(x);
    const Bytes bytes = BytesOf(x);
    if (size_ == 1) return 0;
    return queue_->Push([=, this] { ranks_->AllReduce(dtype, bytes); });
  }

  Ticket ReduceScatter(const Matrix& whole, const Matrix& part) override {
    const DType dtype = SummableType(whole);
    CheckParts(whole, part);
    if (size_ == 1) return Copy(whole, part);
    return queue_->Push([this, dtype, from = BytesOf(whole), to = BytesOf(part)] {
      ranks_->ReduceScatter(dtype, from, to);
    });
  }

  Ticket AllGather(const Matrix& part, const Matrix& whole) override {
    CheckParts(whole, part);
    if (size_ == 1) return Copy(part, whole);
    return queue_->Push(
        [this, from = BytesOf(part), to = BytesOf(whole)] { ranks_->AllGather(from, to); });
  }

  Ticket Send(const Matrix& x, int to) override {
    CheckPeer(to);
    return queue_->Push([this, to, bytes = BytesOf(x)] { ranks_->Send(bytes, to); });
  }

  Ticket Receive(const Matrix& x, int from) override {
    CheckPeer(from);
    return queue_->Push([this, from, bytes = BytesOf(x)] { ranks_->Receive(bytes, from); });
  }

  void Await(Ticket ticket) override {
    if (queue_) queue_->Await(ticket);
  }

 private:
  static Ticket Copy(const Matrix& from, const Matrix& to) {
    if (from.data != to.data) std::ranges::copy(BytesOf(from), BytesOf(to).begin());
    return 0;
  }

  void CheckParts(const Matrix& whole, const Matrix& part) const {
    if (whole.dtype != part.dtype || whole.size() != size_ * part.size()) {
      Fail(ErrorKind::kInvalidArgument, "{} elements of {} are not {} parts of {} elements of {}.",
           whole.size(), DTypeName(whole.dtype), size_, part.size(), DTypeName(part.dtype));
    }
    const Bytes all = BytesOf(whole);
    const Bytes mine = BytesOf(part);
    const std::less<> before;
    if (before(mine.data(), all.data() + all.size()) &&
        before(all.data(), mine.data() + mine.size()) &&
        mine.data() != all.data() + rank_ * mine.size()) {
      Fail(ErrorKind::kInvalidArgument, "the part of rank {} overlaps another rank's place.",
           rank_);
    }
  }

  void CheckPeer(int peer) const {
    if (peer >= 0 && peer < size_ && peer != rank_) return;
    Fail(ErrorKind::kInvalidArgument, "rank {} of {} cannot exchange data with rank {}.", rank_,
         size_, peer);
  }

  int rank_;
  int size_;
  // Both members are absent for one rank. The queue is destroyed first, since its calls use
  // `ranks_`.
  std::optional<BlockingCollectives> ranks_;
  std::optional<CallQueue> queue_;
};

}  // namespace

std::unique_ptr<Collectives> ConnectHosts(Communicator& group, Timeout timeout) {
  return std::make_unique<HostCollectives>(group, timeout);
}

}  // namespace shardkeep::train
