#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace shardkeep {

class PeerChannel;  // In ckpt/dist/peer_channel.h.

using Timeout = std::chrono::milliseconds;

enum class Reduction : uint8_t { kSum, kMin, kOr, kXor };  // Unsigned; sums wrap.

// How the ranks of a job exchange descriptions and results. A checkpoint's tensors never pass
// through it. Every rank makes the same calls in the same order, one at a time. A call throws Error
// (kTimeout) if the others do not join it in time, and the communicator is of no use after that.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Rank 0 gets every rank's message, in order; the others get none.
  virtual std::vector<std::string> Gather(std::string message, Timeout timeout) = 0;

  // Every rank gets the message of `root`.
  virtual std::string Broadcast(std::string message, int root, Timeout timeout) = 0;

  virtual void AllReduce(std::span<uint64_t> values, Reduction reduction, Timeout timeout) = 0;

  // Collective. The ranks that give one `color`, which is not negative, get a communicator among
  // themselves, in the order of `key` and then of their ranks here. Its calls never mix with this
  // one's. The default throws Error (kUnsupported) unless there is only one rank.
  virtual std::unique_ptr<Communicator> Split(int color, int key, Timeout timeout);

  // Collective. The same ranks again, for another thread to use while this one is in use. Throws
  // Error (kUnsupported) if that is not safe.
  virtual std::unique_ptr<Communicator> Duplicate(Timeout timeout) {
    return Split(0, rank(), timeout);
  }

  // Collective. Transfers between pairs of these ranks, for any thread to use. Throws Error
  // (kUnsupported) if that is not safe, as the default does unless there is only one rank.
  virtual std::unique_ptr<PeerChannel> OpenChannel(Timeout timeout);
};

// A job of one rank.
Communicator& SingleProcess();

}  // namespace shardkeep
