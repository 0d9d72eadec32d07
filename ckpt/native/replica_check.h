#pragma once

#include <cstdint>
#include <span>

#include "ckpt/dist/group.h"
#include "ckpt/format/skeleton.h"

namespace shardkeep {

// One rank's copy of a piece that several ranks hold.
struct Replica {
  StoredPiece piece;
  int64_t holder_count = 0;
  bool is_stored = false;  // True on exactly one of the holders.
  uint64_t term = 0;       // Its DigestTerm.
};

// Collective. Throws Error (kInvalidArgument) on every rank, naming the tensor, the region and the
// ranks, if any copies differ. While none does, it costs one all-reduce of a word per tensor.
void CheckReplicasAgree(const Catalog& catalog, std::span<const Replica> mine, const Group& group);

}  // namespace shardkeep
