// A rank's shard of a pack, on the device.
#pragma once

#include <cstdint>
#include <vector>

#include "train/data/packing.h"
#include "train/device/memory.h"
#include "train/model/spec.h"
#include "train/strategy/topology.h"

namespace shardkeep::train {

// All are vectors, and I32 but for `scales`. The last sequence is a filler without labels, which
// may be empty.
struct Tokens {
  Extent extent;
  // For each token.
  Buffer ids;
  Buffer labels;
  Buffer positions;
  Buffer samples;  // The number of its sample in the run.
  Buffer scales;   // Optional: of its embedding.
  Buffer offsets;  // Of each sequence's first token, and then the number of tokens.
  int64_t max_length = 0;

  // The same for the keys that attention sees: under context parallelism, all ranks' tokens in
  // their order and without padding.
  Buffer key_offsets;
  int64_t max_keys = 0;
  Buffer key_mask;  // Absent if every key may be attended to.
  // Under context parallelism: between the keys and the ranks' tokens, one rank after the other.
  // Padding has the key -1.
  Buffer token_of_key;
  Buffer key_of_token;
};

// Takes packs to the device, in memory that all of them can reuse.
class TokenUploader {
 public:
  // All are borrowed.
  TokenUploader(const TransformerSpec& spec, const Topology& topology, Memory& memory);

  // Before Upload. If the pack outgrows the room so far, the pool's spare memory is freed. The room
  // has no bearing on any result.
  void ReserveFor(const TokenPack& pack);

  Tokens Upload(const TokenPack& pack, int64_t first_sample) const;

 private:
  int64_t RowsFor(const TokenPack& pack) const;
  std::vector<float> EmbeddingScales(const TokenPack& pack) const;
  void UploadKeyOrder(const TokenPack& pack, Tokens& tokens) const;

  const TransformerSpec& spec_;
  Memory& memory_;
  int cp_;
  int64_t row_unit_;  // Sequence parallelism divides the rows.
  int64_t capacity_ = 0;
};

}  // namespace shardkeep::train
