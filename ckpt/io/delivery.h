// Copies bytes that have been read into the caller's memory, and verifies their checksums on the
// way.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/digest/crc_copy.h"
#include "ckpt/plan/read_plan.h"

namespace shardkeep {

// A range of the file that consists of whole blocks of one window.
struct ReadStep {
  const ReadWindow* window = nullptr;
  Range bytes;
};

// Returns the address at which the caller wants all of `bytes`, contiguous as in the file, or null
// if there is none.
std::byte* FinalPlaceOf(const ReadWindow& window, Range bytes);

// Delivers the steps of one thread. The bytes are certain to be in place only once it is destroyed.
class Delivery {
 public:
  // With `fused`, which requires HasWideCrc(), checking and copying are one pass that bypasses the
  // processor's cache.
  Delivery(const std::string& path, bool fused) : path_(path), fused_(fused) {}
  Delivery(const Delivery&) = delete;
  Delivery& operator=(const Delivery&) = delete;
  ~Delivery() { FinishCopies(); }

  // Checks the bytes of `step`, which are at `data`, and copies them to where they are wanted,
  // unless they are there already. Without checksums in the extent it only copies. Throws Error
  // (kCorrupt), naming the file and the tensor, if a checksum does not match.
  void Deliver(const ReadStep& step, const std::byte* data);

 private:
  uint64_t CheckWhileCopying(const ReadWindow& window, Range block, const std::byte* data);

  const std::string& path_;
  bool fused_;
  std::vector<ByteCopy> copies_;
};

// Returns the message for a block of `name` whose checksum does not match.
std::string DescribeBadBlock(const std::string& path, std::string_view name, Range block);

}  // namespace shardkeep
