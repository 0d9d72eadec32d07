// The interface through which a back end moves device memory between ranks.
#pragma once

#include <cstdint>

#include "train/device/matrix.h"

namespace shardkeep::train {

// Moves device memory within one group of ranks, on a stream beside the compute stream.
//
// Each call returns a ticket at once. Its work starts after the compute work that is queued so far,
// and after this group's earlier calls. Its operands must be dense, and must be left alone until
// its ticket has been awaited. All ranks must make the same calls in the same order. A Send may not
// finish before its Receive has begun, so all ranks must also issue their transfers in one order.
//
// The reductions are sums of F32, BF16 or F64. They have a fixed order, and give the same result on
// all ranks.
class Collectives {
 public:
  using Ticket = int64_t;  // Identifies a call for Await. The ticket 0 counts as finished.

  virtual ~Collectives() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  virtual Ticket AllReduce(const Matrix& x) = 0;

  // In these two, `whole` consists of size() parts, one after the other. `part` may be this rank's
  // own place in `whole`.
  virtual Ticket ReduceScatter(const Matrix& whole, const Matrix& part) = 0;
  virtual Ticket AllGather(const Matrix& part, const Matrix& whole) = 0;

  virtual Ticket Send(const Matrix& x, int to) = 0;
  virtual Ticket Receive(const Matrix& x, int from) = 0;

  // Makes compute work that is queued from now on run after the call with `ticket` and all calls
  // before it. Throws Error if a rank has failed or does not come in time.
  virtual void Await(Ticket ticket) = 0;
};

}  // namespace shardkeep::train
