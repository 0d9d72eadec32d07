// Manages a GPU's NCCL communicators, and ends them safely when a rank fails or hangs.
#pragma once

#include <nccl.h>

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "ckpt/base/error.h"
#include "ckpt/dist/communicator.h"
#include "ckpt/dist/deadline.h"
#include "cuda/runtime/queue.h"
#include "cuda/train/call_thread.h"

namespace shardkeep::cuda {

// Owns all NCCL communicators of one GPU. The ranks issue their calls in one order, and NCCL starts
// the kernels in that order, so communicators cannot deadlock each other. Each has a stream of its
// own, so that a tensor-parallel sum does not wait for the end of a bucket's or of a receive. If
// NCCL is not known to order its launches, all share one stream instead.
//
// A watchdog thread checks the communicators. After an asynchronous error or a time-out it aborts
// them all, which frees whatever waits for their streams, and every later call throws Error
// (kDevice).
//
// The communicators are blocking, so their start, their end and a call that connects to a peer can
// hang on the host. NCCL forbids aborting a communicator while a thread is inside a call on it. So
// calls run on a CallThread, a call that hangs is left behind, and its communicator is aborted if
// it ever returns. If that communicator has kernels that never end, the process ends with a
// message.
class Network {
  struct Handle;

 public:
  using Ticket = int64_t;
  // A call may outlive its caller, so it must capture by value. It must not throw.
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

    std::shared_ptr<Handle> handle_;  // The communicator, which is null once it is given up.
    bool is_open_ = false;  // Whether the communicator has started, and its end has not begun.
    Timeout timeout_{};
    std::shared_ptr<CUstream_st> stream_;
    Ticket retired_ = 0;
    std::deque<Issued> issued_;  // The unfinished calls. The first has the ticket `retired_` + 1.
  };

  // `on_note` may be empty. It is told of NCCL's settings by the first Join, on that group's rank
  // 0.
  Network(const Queue& compute, std::function<void(const Note&)> on_note);
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  ~Network();

  // Join creates a communicator for the ranks of `group`, and Leave ends it. All ranks of the group
  // must call each together. Leave waits for the queued calls, unless an exception is propagating.
  Link& Join(Communicator& group, Timeout timeout);
  void Leave(Link& link) noexcept;

  // Queues `call` on the link's stream, after the compute work so far, and returns its ticket.
  // `name` is for messages, and must outlive the network.
  Ticket Issue(Link& link, const char* name, Call call);

  // Makes compute work that is queued from now on run after the call with `ticket`.
  void Await(Link& link, Ticket ticket);

  // Throws Error (kDevice) if the communicators have been aborted. Call this after each wait for
  // the device, since aborted calls leave garbage in memory.
  void ThrowIfFailed();

  // Returns whether a call that was left behind may still launch a kernel on its operands.
  bool HasHungCall() const { return calls_.is_busy(); }

 private:
  void Complete(Link& link, const char* name, std::function<ncclResult_t(ncclComm_t&)> call);
  void Watch();

  // The caller of any of these five must hold `mutex_`.
  void Inspect(Link& link);
  void Retire(Link& link);
  void AbortAll(const std::string& message);
  void AbortFor(ncclResult_t result, const char* name);
  void AbortForTimeout(const char* name, const Deadline& deadline);

  const Queue& compute_;
  std::function<void(const Note&)> on_note_;
  Event compute_place_;
  bool orders_launches_ = false;
  CallThread calls_;

  std::mutex mutex_;
  std::condition_variable closing_;
  bool is_closing_ = false;
  std::list<Link> links_;
  const Link* called_ = nullptr;  // The link whose call has not returned, if any.
  std::vector<Event> spare_events_;
  std::optional<Error> failure_;
  std::thread watchdog_;
};

}  // namespace shardkeep::cuda
