#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "ckpt/dist/peer_channel.h"
#include "ckpt/model/dtype.h"

namespace shardkeep::train {

// The algorithms behind ConnectHosts, for two or more ranks and operands that have been checked.
// Terms go straight to the rank that adds them up. That moves as many bytes as a ring, and keeps
// the order of a sum from depending on where the element lies. Used by one thread at a time.
class BlockingCollectives {
 public:
  using Bytes = std::span<std::byte>;

  BlockingCollectives(std::unique_ptr<PeerChannel> channel, Timeout timeout);

  void AllReduce(DType dtype, Bytes x);
  void ReduceScatter(DType dtype, Bytes whole, Bytes part);
  void AllGather(Bytes part, Bytes whole);
  void Send(Bytes x, int to);
  void Receive(Bytes x, int from);

  void Cancel() { channel_->Cancel(); }  // From any thread.

 private:
  using PieceOf = std::function<Bytes(int rank)>;

  // Gives each rank its piece, and adds up those for this rank.
  void Reduce(DType dtype, const PieceOf& piece_of, Bytes sum);
  // Gives all ranks `mine`, and fills their pieces with theirs.
  void Share(Bytes mine, const PieceOf& piece_of);
  void Exchange(const PieceOf& sent_to, const PieceOf& received_from);

  std::unique_ptr<PeerChannel> channel_;
  Timeout timeout_;
  size_t rank_;
  size_t size_;
  size_t piece_bytes_;  // The most that Reduce takes from one rank.
  std::vector<std::byte> scratch_;
  std::vector<const std::byte*> terms_;
  std::vector<Outgoing> sends_;
  std::vector<Incoming> receives_;
};

}  // namespace shardkeep::train
