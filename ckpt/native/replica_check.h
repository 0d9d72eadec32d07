// Compares the replicas that several ranks hold of a piece, by their checksums.
#pragma once

#include <cstdint>
#include <exception>
#include <span>

#include "ckpt/dist/group.h"
#include "ckpt/model/copy_table.h"
#include "ckpt/native/format/skeleton.h"

namespace shardkeep {

// One rank's copy of a piece that several ranks hold.
struct Replica {
  StoredPiece piece;
  int64_t holder_count = 0;
  bool is_stored = false;   // Whether this rank writes the piece. Exactly one holder does.
  bool may_differ = false;  // Whether the piece's tensor has Replicas::kKeepAll.
  uint64_t term = 0;        // The DigestTerm or the fingerprint of this rank's copy.
};

// ReplicasAgree and FindDifferingCopies are collective. For each piece, either all ranks that hold
// it pass their replica in `mine`, or none does.

// Returns whether all copies are equal, which costs one all-reduce of two words. If a rank gives a
// `failure` instead, all ranks throw that.
bool ReplicasAgree(const Catalog& catalog, std::span<const Replica> mine, const Group& group,
                   const std::exception_ptr& failure = nullptr);

// Returns, on every rank, which copies differ and which ranks hold each. Throws Error
// (kInvalidArgument), naming the tensor, the region and the ranks, if one of them may not differ.
CopyTable FindDifferingCopies(const Catalog& catalog, std::span<const Replica> mine,
                              const Group& group);

}  // namespace shardkeep
