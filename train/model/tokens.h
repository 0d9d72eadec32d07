// Uploads a rank's shard of a pack of tokens to the device, with the index arrays that the layers
// need.
#pragma once

#include <cstdint>
#include <vector>

#include "train/data/packing.h"
#include "train/device/memory.h"
#include "train/model/spec.h"
#include "train/strategy/topology.h"

namespace shardkeep::train {

// A rank's tokens on the device. All buffers are vectors, and all but `scales` are I32. After the
// real sequences comes a filler sequence without labels, which pads the rows and may be empty.
struct Tokens {
  Extent extent;
  // The next five vectors have an element for each token.
  Buffer ids;
  Buffer labels;
  Buffer positions;
  Buffer samples;  // The number in the run of each token's sample.
  Buffer scales;   // The factor for each token's embedding, which is optional.
  Buffer offsets;  // The index of each sequence's first token, and then the number of tokens.
  int64_t max_length = 0;

  // The counterparts of `offsets` and `max_length` for the keys that attention sees. Under context
  // parallelism, the keys are all ranks' tokens, in their order and without padding.
  Buffer key_offsets;
  int64_t max_keys = 0;
  Buffer key_mask;  // The attention mask of the keys. It is absent if every key may be attended to.
  // Under context parallelism, these map between the keys and the tokens of all ranks, which are
  // numbered one rank after the other. A padding token has the key -1.
  Buffer token_of_key;
  Buffer key_of_token;
};

// Uploads packs to the device, in blocks of one size so that all packs can reuse them.
class TokenUploader {
 public:
  // The uploader borrows all three arguments.
  TokenUploader(const TransformerSpec& spec, const Topology& topology, Memory& memory);

  // Makes the capacity large enough for `pack`, and must be called before Upload. If the capacity
  // has to grow, the pool's spare memory is freed. Throws Error if the micro-batch has 2^31 tokens
  // or more. The capacity has no bearing on any result.
  void ReserveFor(const TokenPack& pack);

  Tokens Upload(const TokenPack& pack, int64_t first_sample) const;

 private:
  int64_t RowsFor(const TokenPack& pack) const;
  std::vector<float> EmbeddingScales(const TokenPack& pack) const;
  void UploadKeyOrder(const TokenPack& pack, Tokens& tokens) const;

  const TransformerSpec& spec_;
  Memory& memory_;
  int cp_;
  // The rows are a multiple of this, so that sequence parallelism can divide them.
  int64_t row_unit_;
  int64_t capacity_ = 0;
};

}  // namespace shardkeep::train
