// Sends packets from any rank to any set of ranks, over a number of connections that grows with
// log N.
//
// The ranks are the corners of a hypercube. A packet crosses its dimensions from the highest to the
// lowest, and is copied wherever its receivers part. So a packet that all ranks want reaches each
// of them once, and most copies pass between ranks with close numbers, which tend to share a host.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "ckpt/base/bytes.h"
#include "ckpt/dist/peer_channel.h"
#include "ckpt/memory/buffer_pool.h"
#include "ckpt/model/runs.h"

namespace shardkeep {

// Packets should be no larger than this. It leaves room for a header beside 1 MiB of data.
inline constexpr int64_t kPacketBytes = kMiB + 4 * kKiB;

// Bytes for a set of ranks. Copies of a Packet share its memory.
class Packet {
 public:
  // Allocates `size_bytes`, aligned for any dtype. `pool` must outlive the packet and its copies.
  Packet(uint32_t audience, int64_t size_bytes, BufferPool& pool);

  uint32_t audience() const { return audience_; }
  MutableByteSpan bytes() const { return bytes_; }

  // Computes the checksum that the receivers check. Call it once the bytes are in place.
  void Seal() { checksum_ = ComputeChecksum(); }
  bool IsIntact() const { return checksum_ == ComputeChecksum(); }

  uint64_t checksum() const { return checksum_; }
  void set_checksum(uint64_t checksum) { checksum_ = checksum; }

 private:
  uint64_t ComputeChecksum() const;

  uint32_t audience_;
  uint64_t checksum_ = 0;
  std::shared_ptr<void> memory_;
  MutableByteSpan bytes_;
};

// One rank's part in a Multicast. Both functions are called on the calling thread.
struct MulticastEnds {
  // Returns this rank's next sealed packets, or none once it has no more. It may wait for them.
  std::function<std::vector<Packet>()> produce;
  // Takes the bytes of a packet whose audience has this rank, after they have been checked.
  std::function<void(ByteSpan)> consume;
};

// How a Multicast has ended on this rank.
struct MulticastOutcome {
  // Whether every packet for this rank was consumed. If not, some rank has a `failure`.
  bool is_complete = false;
  // What `produce` or `consume` threw on this rank, or Error (kIo) if a packet arrived damaged.
  std::exception_ptr failure;
};

// Returns the ranks to which the channel of a Multicast must connect `rank`, in ascending order.
std::vector<int> MulticastPeers(int rank, int size);

// Delivers the packets of all ranks, in no particular order. Each of `audiences` is an ascending
// list of ranks, and all ranks must give the same. A rank holds a few MiB for each of its peers at
// most, however unevenly the packets are addressed. A failure on one rank makes all stop early, and
// leaves the channel usable. Only the channel's own errors are thrown. All ranks must call this
// together.
MulticastOutcome Multicast(PeerChannel& channel, std::span<const Runs> audiences,
                           const MulticastEnds& ends, BufferPool& pool, Timeout timeout);

}  // namespace shardkeep
