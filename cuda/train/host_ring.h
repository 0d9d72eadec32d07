// Copies between the host and a GPU without making the host wait.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <vector>

#include "ckpt/base/bytes.h"
#include "cuda/runtime/queue.h"
#include "train/device/device.h"

namespace shardkeep::cuda {

// Implements Device::Upload and Download through a ring buffer of pinned memory. A copy from or to
// ordinary memory would make the host wait for the stream. Copies through the ring wait only when
// it is full.
class HostRing {
 public:
  using Mark = train::Device::Mark;

  explicit HostRing(Queue& queue);

  void Upload(const void* from, void* to, int64_t size_bytes);
  Mark Download(const void* from, void* to, int64_t size_bytes);
  bool HasReached(Mark mark);
  void WaitFor(Mark mark);

 private:
  struct Transfer {
    Range place;              // Its bytes in the ring, counted on through every wrap-around.
    std::byte* to = nullptr;  // The destination of a download, or null for an upload.
    Event end;
  };

  Range Reserve(int64_t size_bytes);
  std::byte* At(Range place) const;
  void Push(Range place, std::byte* to);
  void RetireUpTo(Mark mark);

  Queue& queue_;
  PinnedBytes ring_;
  int64_t end_ = 0;
  Mark retired_ = 0;
  // The unfinished transfers. The first has the mark `retired_` + 1.
  std::deque<Transfer> transfers_;
  std::vector<Event> spare_events_;
};

}  // namespace shardkeep::cuda
