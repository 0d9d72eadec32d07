// Takes bytes that have been read to where they are wanted, and checks them on the way.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/digest/crc_copy.h"
#include "ckpt/plan/read_plan.h"

namespace shardkeep {

// Whole blocks of one window.
struct ReadStep {
  const ReadWindow* window = nullptr;
  Range bytes;
};

// Where the caller wants all of `bytes`, just as they lie in the file; null if nowhere.
std::byte* FinalPlaceOf(const ReadWindow& window, Range bytes);

// Serves one thread. The bytes are in place once it is destroyed.
class Delivery {
 public:
  // With `fused`, which needs HasWideCrc(), checking and copying are one pass that spares the
  // cache.
  Delivery(const std::string& path, bool fused) : path_(path), fused_(fused) {}
  Delivery(const Delivery&) = delete;
  Delivery& operator=(const Delivery&) = delete;
  ~Delivery() { FinishCopies(); }

  // `data` holds the step's bytes, and may be their final place. Throws Error (kCorrupt), naming
  // the file and the tensor, if a checksum does not match.
  void Deliver(const ReadStep& step, const std::byte* data);

 private:
  uint64_t CheckWhileCopying(const ReadWindow& window, Range block, const std::byte* data);

  const std::string& path_;
  bool fused_;
  std::vector<ByteCopy> copies_;
};

// The message for a block of `name` whose checksum does not match.
std::string DescribeBadBlock(const std::string& path, std::string_view name, Range block);

}  // namespace shardkeep
