#pragma once

#include <cstdint>

#include "train/device/matrix.h"

namespace shardkeep::train {

// Moves device memory within one group of ranks, on a stream beside the compute stream.
//
// A call starts after the compute work that is queued so far and after this group's earlier calls,
// and returns at once. Its operands are dense, and belong to it until its ticket has been awaited.
// All ranks make the same calls in the same order. A Send may not finish before its Receive has
// begun, so all ranks must also issue their transfers in one order.
//
// Sums are of F32, BF16 or F64, have a fixed order, and are the same on all ranks.
class Collectives {
 public:
  using Ticket = int64_t;  // 0 has always finished.

  virtual ~Collectives() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  virtual Ticket AllReduce(const Matrix& x) = 0;

  // `whole` is size() parts, one after the other. `part` may be this rank's place in it.
  virtual Ticket ReduceScatter(const Matrix& whole, const Matrix& part) = 0;
  virtual Ticket AllGather(const Matrix& part, const Matrix& whole) = 0;

  virtual Ticket Send(const Matrix& x, int to) = 0;
  virtual Ticket Receive(const Matrix& x, int from) = 0;

  // Compute work that is queued from now on runs after this call and all before it. Throws Error if
  // a rank has failed or does not come in time.
  virtual void Await(Ticket ticket) = 0;
};

}  // namespace shardkeep::train
