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

// This is time for another job to finish its own rendezvous on the port, or for a new host's name
// to become known.
inline constexpr Timeout kMaxRetryTime = std::chrono::seconds(30);

// Repeats `attempt` until it throws no Error. At the deadline, which `attempt` may move, throws the
// last that tells a cause.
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

// Returns LoopbackAdvice with a space before it, or nothing.
std::string LoopbackSuffix(const Launch& launch);

// These two try for a while, and then throw Error (kIo).
std::vector<Endpoint> ResolveMaster(const Launch& launch, const Deadline& deadline);
Socket Listen(const Launch& launch, const Deadline& deadline);

// Connects a rank to rank 0's host, and knows when that has failed for too long. Rank 0 may be late
// by any time, but meanwhile its host refuses connections, and torchrun's store accepts them.
class Dialer {
 public:
  Dialer(const Launch& launch, const Deadline& deadline);

  // Connects to the launch's own port.
  Socket DialMaster(std::span<const Endpoint> endpoints);

  // Connects to a port that has just been read from the store, and may be an earlier attempt's.
  Socket DialPosted(std::span<const Endpoint> endpoints);

  // This is the end of the attempts. It comes forward when the host counts as lost.
  const Deadline& give_up() const { return give_up_; }

  // Throws Error (kTimeout), which explains why the attempts have ended with `error`.
  [[noreturn]] void FailAfter(const Error& error) const;

 private:
  Socket Dial(std::span<const Endpoint> endpoints, bool may_be_refused);
  void NoteAnswer();

  const Launch& launch_;
  Deadline deadline_;
  Deadline give_up_;
  bool has_false_loopback_;  // Rank 0 is said to be on another host, but its address leads to this
                             // one.
  Deadline silence_{Deadline::kLongest};
};

}  // namespace shardkeep
