#include "cuda/train/host_ring.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "cuda/runtime/check.h"

namespace shardkeep::cuda {
namespace {

// A token takes 20 bytes, so a ring of this size holds two steps of over a million tokens on each
// rank.
constexpr int64_t kRingBytes = 64 * kMiB;
constexpr int64_t kMostTransferBytes = kRingBytes / 8;

}  // namespace

HostRing::HostRing(Queue& queue) : queue_(queue), ring_(NewPinnedBytes(kRingBytes)) {}

void HostRing::Upload(const void* from, void* to, int64_t size_bytes) {
  for (int64_t done = 0; done < size_bytes; done += kMostTransferBytes) {
    const Range place = Reserve(std::min(kMostTransferBytes, size_bytes - done));
    std::memcpy(At(place), static_cast<const std::byte*>(from) + done, place.size());
    Check(cudaMemcpyAsync(static_cast<std::byte*>(to) + done, At(place), place.size(),
                          cudaMemcpyHostToDevice, queue_.stream()),
          "queuing an upload");
    Push(place, nullptr);
  }
}

HostRing::Mark HostRing::Download(const void* from, void* to, int64_t size_bytes) {
  if (size_bytes == 0) Push(Reserve(0), nullptr);
  for (int64_t done = 0; done < size_bytes; done += kMostTransferBytes) {
    const Range place = Reserve(std::min(kMostTransferBytes, size_bytes - done));
    Check(cudaMemcpyAsync(At(place), static_cast<const std::byte*>(from) + done, place.size(),
                          cudaMemcpyDeviceToHost, queue_.stream()),
          "queuing a download");
    Push(place, static_cast<std::byte*>(to) + done);
  }
  return retired_ + std::ssize(transfers_);
}

bool HostRing::HasReached(Mark mark) {
  if (mark > retired_ && !HasHappened(transfers_[mark - retired_ - 1].end.get())) return false;
  RetireUpTo(mark);
  return true;
}

void HostRing::WaitFor(Mark mark) {
  if (HasReached(mark)) return;
  Check(cudaEventSynchronize(transfers_[mark - retired_ - 1].end.get()), "running queued work");
  RetireUpTo(mark);
}

Range HostRing::Reserve(int64_t size_bytes) {
  constexpr int64_t kAlignment = 64;
  int64_t begin = RoundUp(end_, kAlignment);
  if (begin % kRingBytes + size_bytes > kRingBytes) begin = RoundUp(begin, kRingBytes);
  end_ = begin + size_bytes;
  while (!transfers_.empty() && end_ - transfers_.front().place.begin > kRingBytes) {
    WaitFor(retired_ + 1);
  }
  return {begin, end_};
}

std::byte* HostRing::At(Range place) const { return ring_.get() + place.begin % kRingBytes; }

void HostRing::Push(Range place, std::byte* to) {
  cudaStream_t stream = queue_.stream();
  if (spare_events_.empty()) spare_events_.push_back(NewEvent());
  Check(cudaEventRecord(spare_events_.back().get(), stream), "marking the stream");
  transfers_.push_back({place, to, std::move(spare_events_.back())});
  spare_events_.pop_back();
}

void HostRing::RetireUpTo(Mark mark) {
  for (; retired_ < mark; ++retired_, transfers_.pop_front()) {
    Transfer& transfer = transfers_.front();
    if (transfer.to != nullptr) std::memcpy(transfer.to, At(transfer.place), transfer.place.size());
    spare_events_.push_back(std::move(transfer.end));
  }
}

}  // namespace shardkeep::cuda
