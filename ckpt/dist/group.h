#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "ckpt/dist/communicator.h"

namespace shardkeep {

// Collective steps that succeed on every rank or fail with the same Error on every rank. Whatever
// can throw belongs inside a step, or one rank would leave the others waiting. Steps do not nest.
class Group {
 public:
  Group(Communicator& communicator, Timeout timeout)
      : communicator_(communicator), timeout_(timeout) {}

  int rank() const { return communicator_.rank(); }
  int size() const { return communicator_.size(); }

  // Runs `step` everywhere. If it throws anywhere, all ranks get the lowest such rank's error.
  void OnAll(const std::function<void()>& step) const;

  // Runs `step` on rank 0, and gives all ranks its result.
  std::string OnRoot(const std::function<std::string()>& step) const;

  // Runs `step` everywhere, and gives rank 0 all results.
  std::vector<std::string> Collect(const std::function<std::string()>& step) const;

  void AllReduce(std::span<uint64_t> values, Reduction reduction) const {
    communicator_.AllReduce(values, reduction, timeout_);
  }

  // True if every rank passed the same value.
  bool AllEqual(uint64_t value) const;

 private:
  void Run(const std::function<void()>& step, bool name_rank) const;

  Communicator& communicator_;
  Timeout timeout_;
};

}  // namespace shardkeep
