// The interface through which the ranks of a job talk. JoinWorld returns one, and a program that
// has its own transport can implement it.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace shardkeep {

class PeerChannel;  // Its definition is in ckpt/dist/peer_channel.h.

using Timeout = std::chrono::milliseconds;

// How AllReduce combines values. They are unsigned, and sums wrap around.
enum class Reduction : uint8_t { kSum, kMin, kOr, kXor };

// Carries descriptions and results between the ranks of a job. Tensors pass only through
// its channels. Every rank must make the same calls in the same order, one at a time. A call throws
// Error (kTimeout) if the other ranks do not join it in time, and the communicator cannot be used
// after that.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Returns every rank's `message` on rank 0, in the order of the ranks, and an empty list
  // elsewhere.
  virtual std::vector<std::string> Gather(std::string message, Timeout timeout) = 0;

  // Returns the `message` of rank `root` on every rank.
  virtual std::string Broadcast(std::string message, int root, Timeout timeout) = 0;

  // Replaces each of `values` by its reduction over all ranks.
  virtual void AllReduce(std::span<uint64_t> values, Reduction reduction, Timeout timeout) = 0;

  // Returns a communicator among the ranks that give the same `color`, which must not be negative.
  // They are ordered by `key`, and then by their ranks here. Its calls never mix with this
  // communicator's. The default throws Error (kUnsupported) unless there is only one rank. All
  // ranks must call this together.
  virtual std::unique_ptr<Communicator> Split(int color, int key, Timeout timeout);

  // Returns a communicator of the same ranks, which another thread can use while this one is in
  // use. Throws Error (kUnsupported) if that is not safe. All ranks must call this together.
  virtual std::unique_ptr<Communicator> Duplicate(Timeout timeout) {
    return Split(0, rank(), timeout);
  }

  // Returns a channel for transfers between pairs of these ranks, which one thread at a time can
  // use. Throws Error (kUnsupported) if that is not safe, as the default does unless there is only
  // one rank. All ranks must call this together.
  virtual std::unique_ptr<PeerChannel> OpenChannel(Timeout timeout);

  // Returns a channel that reaches at least the ranks `peers`, each of which must name this rank in
  // turn. A load passes tensors on through it, on the thread that uses this communicator. The
  // default returns null, and then each rank reads for itself. All ranks must call this together.
  virtual std::shared_ptr<PeerChannel> ConnectPeers(std::span<const int> /*peers*/,
                                                    Timeout /*timeout*/) {
    return nullptr;
  }
};

// Returns the communicator of a job that has one rank.
Communicator& SingleProcess();

}  // namespace shardkeep
