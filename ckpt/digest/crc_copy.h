// A CRC kernel on 256-bit carry-less multiplication, for two things that ISA-L does not do: copying
// in the same pass, and using that width on processors without AVX-512, such as AMD's Zen 3.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "ckpt/base/bytes.h"

namespace shardkeep {

// HasWideCrc returns whether the processor can run the kernel. PrefersWideCrc returns whether the
// kernel beats ISA-L even with nothing to copy.
bool HasWideCrc();
bool PrefersWideCrc();

struct ByteCopy {
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
  int64_t size = 0;
};

// Returns Crc64(data, before), and meanwhile carries out `copies`, whose sources lie in `data`. The
// checksum keeps the multiplier busy while the copies wait for memory. They bypass the cache, and
// other threads see them only after FinishCopies. It requires HasWideCrc().
uint64_t WideCrc64(ByteSpan data, uint64_t before, std::span<const ByteCopy> copies = {});

void FinishCopies();

}  // namespace shardkeep
