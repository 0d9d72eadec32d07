// Point-to-point transfers of bytes between ranks, for the trainer's collectives and for loads.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ckpt/base/error.h"
#include "ckpt/dist/communicator.h"

namespace shardkeep {

class Deadline;

struct Outgoing {
  int to = 0;
  std::span<const std::byte> bytes;
};

struct Incoming {
  int from = 0;
  std::span<std::byte> bytes;
};

// Communicator::OpenChannel returns a channel. It may outlive its communicator, and any one thread
// at a time may use it while the communicator is in use. Destroying it does not wait for other
// ranks.
class PeerChannel {
 public:
  PeerChannel(const PeerChannel&) = delete;
  PeerChannel& operator=(const PeerChannel&) = delete;
  virtual ~PeerChannel() = default;

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(job_ranks_.size()); }
  // Returns whether an Exchange has failed in a way that is final.
  bool has_failed() const { return failure_.has_value(); }

  // Carries out all `sends` and `receives` at once; only the ranks that they name take part. The
  // n-th send from one rank to another goes to the n-th receive there, and may wait for it.
  //
  // Throws Error: kInvalidArgument for a peer that is not another rank; kTimeout if a peer has
  // gone, does not come in time or gives another size; kCancelled after Cancel. The last two kinds
  // are final, and make the peers' transfers with this rank fail too. However the call ends, the
  // memory is the caller's again.
  void Exchange(std::span<const Outgoing> sends, std::span<const Incoming> receives,
                Timeout timeout);

  // Makes the Exchange that is under way throw, or else the next one. Any thread may call it.
  virtual void Cancel() = 0;

 protected:
  // Error messages name each rank by its entry in `job_ranks`.
  PeerChannel(int rank, std::vector<int> job_ranks);

  virtual void Transfer(std::span<const Outgoing> sends, std::span<const Incoming> receives,
                        const Deadline& deadline) = 0;

  // Stops using the memory of the transfers, and tells the peers. It is called once, if Transfer
  // throws.
  virtual void Abandon() = 0;

  [[noreturn]] void FailLate(int peer, const Deadline& deadline) const;
  [[noreturn]] void FailGone(int peer) const;
  [[noreturn]] void FailSizes(int from, size_t sent_bytes, int to, size_t expected_bytes) const;
  [[noreturn]] static void FailCancelled();

 private:
  void CheckPeer(int peer) const;

  int rank_;
  std::vector<int> job_ranks_;
  std::optional<Error> failure_;
};

}  // namespace shardkeep
