// Collects what a save needs from one rank's memory: the pieces that the rank writes, and the
// checksums of its replicas. Nothing here talks to other ranks.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "ckpt/native/state_plan.h"

namespace shardkeep {

struct Capture {
  struct Checksums {
    std::optional<uint64_t> term;  // The DigestTerm, if it is known before the piece is written.
    std::optional<uint64_t> fingerprint;  // The fingerprint, if it has been computed.
  };

  Capture() = default;
  Capture(Capture&&) = default;
  Capture& operator=(Capture&&) = default;

  std::vector<Piece> copies;  // The pieces as the snapshot holds them, if there is one.
  // The tensors that were captured. Without a snapshot, `stored` points into them.
  std::shared_ptr<const void> tensors;
  // These two have an entry for each piece of StatePlan::stored(). The written bytes of a piece
  // with a `device_term` must have that DigestTerm too.
  std::vector<TypedPiece> stored;
  std::vector<Checksums> checksums;
  // The DigestTerm of each of StatePlan::compared(), or its fingerprint if the plan compares those.
  // It is empty if none were asked for.
  std::vector<uint64_t> compared;
  std::shared_ptr<DeviceMemory> device;
};

struct CaptureOptions {
  // If this is set, the pieces are copied into it, so that the capture does not depend on the
  // tensors' memory.
  Snapshot* snapshot = nullptr;
  bool compares = true;  // Whether to read the replicas that another rank stores.
  int threads = 1;
};

// Captures `pieces`, which are those of `state` or copies of them. Replicas that another rank
// stores are checksummed, but never copied. If the state has a device, OrderAfterCaller must have
// been called on it.
Capture CaptureState(const StatePlan& plan, const StateDict& state,
                     std::span<const TypedPiece> pieces, const CaptureOptions& options);

// Returns this rank's replicas of at most `largest_bytes`, with the checksums by which the plan
// compares them. It reads the stored ones whose checksums `capture` does not have yet.
std::vector<Replica> ReplicasOf(const StatePlan& plan, Capture& capture, int64_t largest_bytes,
                                int threads);

}  // namespace shardkeep
