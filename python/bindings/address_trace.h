// Lets a walk over a state fetch into the cache what it will soon need.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace shardkeep::python {

// A DTensor is a dozen small objects that point to each other, and the misses of the cache take
// half of the time to read one. But a walk meets the same objects as the last, in the same order.
// The addresses are only hints to the processor, so a stale one does no harm.
class AddressTrace {
 public:
  // Begins another walk.
  void Restart() {
    addresses_.resize(count_);
    count_ = 0;
  }

  // Notes that the walk has used `address`, and fetches what the last walk used a little later.
  void Note(const void* address) {
    if (count_ + kAhead < addresses_.size()) {
      const uintptr_t soon = addresses_[count_ + kAhead];
      // NOLINTBEGIN(performance-no-int-to-ptr)
      __builtin_prefetch(reinterpret_cast<const void*>(soon - kReach));
      __builtin_prefetch(reinterpret_cast<const void*>(soon + kReach));
      // NOLINTEND(performance-no-int-to-ptr)
    }
    if (count_ == addresses_.size()) addresses_.emplace_back();
    addresses_[count_++] = reinterpret_cast<uintptr_t>(address);
  }

 private:
  static constexpr size_t kAhead = 32;
  // Python keeps a part of an object in front of its address.
  static constexpr uintptr_t kReach = 32;

  std::vector<uintptr_t> addresses_;
  size_t count_ = 0;
};

}  // namespace shardkeep::python
