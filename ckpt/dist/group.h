// Runs a step of an operation on all ranks or on rank 0, and shares its result or its error.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "ckpt/dist/communicator.h"

namespace shardkeep {

template <typename T>
struct Archived;  // Its definition is in ckpt/base/archive.h.

// Each method is collective, and either succeeds on every rank or fails with the same Error on
// every rank. Only a failure of the communicator, such as a time-out, may differ by rank. Whatever
// can throw belongs inside a step, or one rank would leave the others waiting. Steps do not nest.
class Group {
 public:
  Group(Communicator& communicator, Timeout timeout)
      : communicator_(communicator), timeout_(timeout) {}

  int rank() const { return communicator_.rank(); }
  int size() const { return communicator_.size(); }

  // Runs `step` on every rank. If it throws on any, all ranks throw the error of the lowest such
  // rank.
  void OnAll(const std::function<void()>& step) const;

  // Runs `step` on rank 0, and gives all ranks its result, if it has one. A result other than a
  // string travels through cereal, so its caller must include "ckpt/base/archive.h".
  template <typename Step, typename Result = std::invoke_result_t<const Step&>>
  auto OnRoot(const Step& step) const {
    if constexpr (std::is_void_v<Result>) {
      Run(
          [&] {
            if (rank() == 0) step();
          },
          false);
    } else if constexpr (std::is_convertible_v<Result, std::string>) {
      return StringOnRoot(step);
    } else {
      return Archived<Result>::Read(StringOnRoot([&] { return Archived<Result>::Write(step()); }));
    }
  }

  // Runs `step` on every rank. Returns all results on rank 0, in the order of the ranks, and an
  // empty list elsewhere.
  std::vector<std::string> Collect(const std::function<std::string()>& step) const;

  void AllReduce(std::span<uint64_t> values, Reduction reduction) const {
    communicator_.AllReduce(values, reduction, timeout_);
  }

  // Returns whether every rank passed the same value.
  bool AllEqual(uint64_t value) const;

 private:
  void Run(const std::function<void()>& step, bool name_rank) const;
  std::string StringOnRoot(const std::function<std::string()>& step) const;

  Communicator& communicator_;
  Timeout timeout_;
};

}  // namespace shardkeep
