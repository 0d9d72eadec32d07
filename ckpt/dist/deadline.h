#pragma once

#include <algorithm>
#include <chrono>
#include <vector>

#include "ckpt/base/fail.h"
#include "ckpt/dist/communicator.h"

namespace shardkeep {

// Returns the remedies of an error in which another rank may merely be slow.
inline std::vector<Remedy> WaitLonger() { return {{"To wait longer", {Set(Option::kTimeout)}}}; }

// The moment at which a time-out that starts now runs out.
class Deadline {
 public:
  using Clock = std::chrono::steady_clock;

  // As good as for ever, and still within the range of the clock.
  static constexpr Timeout kLongest = std::chrono::years(100);

  explicit Deadline(Timeout timeout)
      : timeout_(std::clamp(timeout, Timeout(0), kLongest)), end_(Clock::now() + timeout_) {}

  Clock::time_point end() const { return end_; }
  bool passed() const { return Clock::now() >= end_; }
  Timeout left() const {
    return std::max(Timeout(0), std::chrono::ceil<Timeout>(end_ - Clock::now()));
  }
  double seconds() const { return std::chrono::duration<double>(timeout_).count(); }

  // This deadline, or `limit` from now if that is sooner.
  Deadline Within(Timeout limit) const { return limit < left() ? Deadline(limit) : *this; }

 private:
  Timeout timeout_;
  Clock::time_point end_;
};

}  // namespace shardkeep
