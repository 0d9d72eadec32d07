// The address at which the ranks meet: how rank 0 listens there, and how the others reach it.
#pragma once

#include <algorithm>
#include <chrono>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "ckpt/base/error.h"
#include "ckpt/dist/deadline.h"
#include "ckpt/dist/launcher.h"
#include "ckpt/dist/socket.h"

namespace shardkeep {

// How long to retry listening or looking up a name. It leaves time for another job to finish its
// own rendezvous on the port, or for a new host's name to become known.
inline constexpr Timeout kMaxRetryTime = std::chrono::seconds(30);

// Calls `attempt` until it throws no Error, and returns its result. At `deadline`, which `attempt`
// may move, it throws the last error that was not a time-out, or else the first.
template <typename Attempt>
auto RetryUntil(const Deadline& deadline, Attempt attempt) {
  std::optional<Error> cause;
  for (Timeout pause(2);; pause = std::min(2 * pause, Timeout(250))) {
    try {
      return attempt();
    } catch (const Error& error) {
      if (!cause || error.kind() != ErrorKind::kTimeout) cause = error;
    }
    std::this_thread::sleep_for(std::min(pause, deadline.left()));
    if (deadline.passed()) throw Error(*cause);
  }
}

// Returns the address and the port, for a message.
std::string Where(const Launch& launch);

// Returns LoopbackAdvice with a space before it, or an empty string if there is none.
std::string LoopbackSuffix(const Launch& launch);

// ResolveMaster looks up rank 0's address, and Listen opens rank 0's socket. Both retry for up to
// kMaxRetryTime, and then throw Error (kIo).
std::vector<Endpoint> ResolveMaster(const Launch& launch, const Deadline& deadline);
Socket Listen(const Launch& launch, const Deadline& deadline);

// Connects a rank to rank 0's host, and decides when to give up. Rank 0 may start arbitrarily late,
// but its host still answers meanwhile: it refuses connections, or torchrun's store accepts them.
class Dialer {
 public:
  Dialer(const Launch& launch, const Deadline& deadline);

  // Connects to the launch's own port.
  Socket DialMaster(std::span<const Endpoint> endpoints);

  // Connects to a port that has just been read from torchrun's store. An earlier attempt of the job
  // may have left that port there.
  Socket DialPosted(std::span<const Endpoint> endpoints);

  // Returns the deadline for the attempts. It is shortened when the host counts as lost.
  const Deadline& give_up() const { return give_up_; }

  // Throws Error (kTimeout), which explains why the attempts have ended with `error`.
  [[noreturn]] void FailAfter(const Error& error) const;

 private:
  Socket Dial(std::span<const Endpoint> endpoints, bool may_be_refused);
  void NoteAnswer();

  const Launch& launch_;
  Deadline deadline_;
  Deadline give_up_;
  // Whether rank 0 is said to be on another host, although its address leads to this one.
  bool has_false_loopback_;
  Deadline silence_{Deadline::kLongest};
};

}  // namespace shardkeep
