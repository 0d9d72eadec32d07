// Manages a GPU's NCCL communicators, and ends them safely when a rank fails or hangs.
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

// Owns all NCCL communicators of one GPU. Each has a stream of its own, so that a tensor-parallel
// sum does not queue behind a bucket or a receive. One thread issues all calls, in an order that
// the ranks share, so they would not deadlock even if the GPU ran them one at a time.
//
// A watchdog thread checks the communicators. After an asynchronous error or a time-out it aborts
// them all, which frees whatever waits for their streams, and every later call throws Error
// (kDevice). The communicators are non-blocking, since one may not be aborted while a thread is
// inside a call on it.
class Network {
 public:
  using Ticket = int64_t;
  using Call = std::function<ncclResult_t(ncclComm_t, cudaStream_t)>;

  // One NCCL communicator, with its stream and its unfinished calls.
  class Link {
    friend class Network;

    struct Issued {
      const char* name = nullptr;
      Event end;
      // The deadline is set when this call becomes the oldest unfinished one.
      std::optional<Deadline> deadline;
    };

    ncclComm_t ranks_ = nullptr;  // The communicator, which is null again once it is aborted.
    Timeout timeout_{};
    Stream stream_;
    Ticket retired_ = 0;
    std::deque<Issued> issued_;  // The unfinished calls. The first has the ticket `retired_` + 1.
  };

  explicit Network(const Queue& compute);
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  ~Network();

  // Join creates a communicator for the ranks of `group`, and Leave ends it. All ranks of the group
  // must call each together. Leave waits for the queued calls, unless an exception is propagating.
  Link& Join(Communicator& group, Timeout timeout);
  void Leave(Link& link) noexcept;

  // Queues `call` on the link's stream, after the compute work so far, and returns its ticket.
  // `name` is for messages, and must outlive the network.
  Ticket Issue(Link& link, const char* name, const Call& call);

  // Makes compute work that is queued from now on run after the call with `ticket`.
  void Await(Link& link, Ticket ticket);

  // Throws Error (kDevice) if the communicators have been aborted. Call this after each wait for
  // the device, since aborted calls leave garbage in memory.
  void ThrowIfFailed();

 private:
  void Complete(Link& link, const char* name, const std::function<ncclResult_t()>& call);
  void Watch();

  // The caller of any of these five must hold `mutex_`.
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
