#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <vector>

#include "ckpt/base/bytes.h"
#include "cuda/runtime/queue.h"
#include "train/device/device.h"

namespace shardkeep::cuda {

// Device::Upload and Download, through a ring of pinned memory. A copy from or to ordinary memory
// would make the host wait for the stream; these do so only when the ring is full.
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
    Range place;              // Counted through all turns of the ring.
    std::byte* to = nullptr;  // Of a download.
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
  std::deque<Transfer> transfers_;  // Their marks go on from `retired_`.
  std::vector<Event> spare_events_;
};

}  // namespace shardkeep::cuda
