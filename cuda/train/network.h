#pragma once

#include <nccl.h>

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "ckpt/base/error.h"
#include "ckpt/dist/communicator.h"
#include "ckpt/dist/deadline.h"
#include "cuda/runtime/queue.h"

namespace shardkeep::cuda {

// All NCCL communicators of one GPU. Each has a stream of its own, so that a tensor-parallel sum
// does not queue behind a bucket or a receive. One thread issues all calls, in an order that the
// ranks share, so they would not deadlock even if the GPU ran them one at a time.
//
// Another thread watches them. After an asynchronous error or a time-out it aborts them all, which
// frees whatever waits for their streams, and every later call throws Error (kDevice). The
// communicators do not block, since one may not be aborted while a thread is inside a call on it.
class Network {
 public:
  using Ticket = int64_t;
  using Call = std::function<ncclResult_t(ncclComm_t, cudaStream_t)>;

  // One communicator.
  class Link {
    friend class Network;

    struct Issued {
      const char* name = nullptr;
      Event end;
      std::optional<Deadline> deadline;  // From when it is the oldest.
    };

    ncclComm_t ranks_ = nullptr;  // Null again once it is aborted.
    Timeout timeout_{};
    Stream stream_;
    Ticket retired_ = 0;
    std::deque<Issued> issued_;  // Their tickets go on from `retired_`.
  };

  explicit Network(const Queue& compute);
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  ~Network();

  // Both are collective. Leaving waits for what is queued, unless an exception is on its way.
  Link& Join(Communicator& group, Timeout timeout);
  void Leave(Link& link) noexcept;

  // Runs `call` after the compute work so far. `name` is for messages, and outlives this.
  Ticket Issue(Link& link, const char* name, const Call& call);

  // Compute work that is queued from now on runs after that call.
  void Await(Link& link, Ticket ticket);

  // What aborted calls leave in memory is garbage. So ask this after each wait for the device.
  void ThrowIfFailed();

 private:
  void Complete(Link& link, const char* name, const std::function<ncclResult_t()>& call);
  void Watch();

  // These need the mutex.
  void Inspect(Link& link);
  void Retire(Link& link);
  void AbortAll(const std::string& message);
  void AbortFor(ncclResult_t result, const Link& link, const char* name);
  void AbortForTimeout(const char* name, const Deadline& deadline);

  const Queue& compute_;
  Event compute_place_;

  std::mutex mutex_;
  std::condition_variable closing_;
  bool is_closing_ = false;
  std::list<Link> links_;
  std::vector<Event> spare_events_;
  std::optional<Error> failure_;
  std::thread watchdog_;
};

}  // namespace shardkeep::cuda
