// Host memory for the CPU back end: its allocator, and scratch space for temporary arrays.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace shardkeep::train {

// These implement Device::Allocate and Device::Free for the host. Large blocks are on huge pages,
// where the system has them.
void* AllocateHost(int64_t size_bytes);
void FreeHost(void* data, int64_t size_bytes);

// A source of temporary arrays whose memory is kept from one use to the next. One thread at a time
// may use it.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  // Returns an array of `count` elements with unspecified contents, which is valid until Reset.
  template <typename T = float>
  T* Take(int64_t count) {
    return static_cast<T*>(TakeBytes(count * int64_t{sizeof(T)}));
  }

  float* TakeZeros(int64_t count);

  void Reset() { taken_ = 0; }

 private:
  struct Block {
    void* data = nullptr;
    int64_t size_bytes = 0;
  };

  void* TakeBytes(int64_t size_bytes);

  std::vector<Block> blocks_;
  size_t taken_ = 0;
};

}  // namespace shardkeep::train
