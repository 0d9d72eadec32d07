#include "ckpt/base/random_id.h"

#include <random>

namespace shardkeep {

uint64_t RandomId() {
  // The device is named, because the default may be the CPU's generator, which is constant on some
  // faulty chips.
  std::random_device device("/dev/urandom");
  return std::uniform_int_distribution<uint64_t>()(device);
}

}  // namespace shardkeep
