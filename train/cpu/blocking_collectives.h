// The algorithms of the CPU's collectives, as calls that return only when they are done.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "ckpt/dist/peer_channel.h"
#include "ckpt/model/dtype.h"

namespace shardkeep::train {

// Carries out the collectives of ConnectHosts, for two or more ranks and operands that the caller
// has checked. Each term of a sum goes straight to the rank that adds it up. That moves as many
// bytes as a ring does, and keeps the order of a sum from depending on where the element lies. One
// thread at a time may use it.
class BlockingCollectives {
 public:
  using Bytes = std::span<std::byte>;

  BlockingCollectives(std::unique_ptr<PeerChannel> channel, Timeout timeout);

  void AllReduce(DType dtype, Bytes x);
  void ReduceScatter(DType dtype, Bytes whole, Bytes part);
  void AllGather(Bytes part, Bytes whole);
  void Send(Bytes x, int to);
  void Receive(Bytes x, int from);

  // Makes the running call, or else the next one, throw. Any thread may call this.
  void Cancel() { channel_->Cancel(); }

 private:
  using PieceOf = std::function<Bytes(int rank)>;

  // Sends piece_of(rank) to each other rank, and adds up the pieces for this rank into `sum`.
  void Reduce(DType dtype, const PieceOf& piece_of, Bytes sum);
  // Sends `mine` to all other ranks, and receives what each of them sends into piece_of(rank).
  void Share(Bytes mine, const PieceOf& piece_of);
  void Exchange(const PieceOf& sent_to, const PieceOf& received_from);

  std::unique_ptr<PeerChannel> channel_;
  Timeout timeout_;
  size_t rank_;
  size_t size_;
  size_t piece_bytes_;  // The most bytes that Reduce takes from one rank at a time.
  std::vector<std::byte> scratch_;
  std::vector<const std::byte*> terms_;
  std::vector<Outgoing> sends_;
  std::vector<Incoming> receives_;
};

}  // namespace shardkeep::train
