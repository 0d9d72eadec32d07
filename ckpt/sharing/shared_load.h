// Lets the ranks of a load read between them, once, the stored bytes that several of them need.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "ckpt/base/progress.h"
#include "ckpt/context.h"
#include "ckpt/device/device_memory.h"
#include "ckpt/model/source.h"
#include "ckpt/sharing/share_plan.h"

namespace shardkeep {

// Pieces that a load fills, which are all in the host's memory or all in a device's.
struct LoadTargets {
  std::span<const TensorRead> pieces;
  std::span<const DType> dtypes;   // The dtype of each piece's memory.
  DeviceMemory* device = nullptr;  // OrderAfterCaller must be called on it before any read.
};

// The parts of LoadTargets that a rank has to read by itself.
struct UnsharedReads {
  std::vector<TensorRead> pieces;
  std::vector<DType> dtypes;
};

// The constructor and Run are collective, and the constructor's arguments are borrowed.
class SharedLoad {
 public:
  // Plans the sharing, and connects the ranks if there is any. There is none if the communicator
  // cannot move data, if the ranks' sources have different files, if a few ranks find all of it in
  // the page cache, or if SHARDKEEP_SHARE_READS is 0 on some rank. A tensor for which `may_share`
  // is false is never shared. All ranks must give the same answers.
  SharedLoad(const Source& source, std::vector<LoadTargets> targets,
             const std::function<bool(const TensorInfo&)>& may_share, const Context& context);

  // Returns whether the ranks share anything. The answer is the same on all of them.
  bool is_needed() const { return channel_ != nullptr; }

  // Fills the shared parts of the targets, and counts their stored bytes on `meter`. It calls
  // `on_overflow` with each tensor in which a cast has made a finite value infinite. Throws the
  // same Error on all ranks, unless they lose touch. Call this only if is_needed().
  void Run(ProgressMeter& meter, const std::function<void(size_t tensor)>& on_overflow);

  // Returns what Run leaves unfilled of `targets[index]`.
  UnsharedReads Rest(size_t index) const;

 private:
  // A piece of `targets_`, and the Want that it stands for.
  struct Destination {
    size_t tensor = 0;  // The tensor, with an alias resolved.
    const LoadTargets* targets = nullptr;
    size_t index = 0;
    size_t want = 0;

    const Piece& piece() const { return targets->pieces[index].piece; }
    DType dtype() const { return targets->dtypes[index]; }
  };
  class Receiver;

  void ListWants(const std::function<bool(const TensorInfo&)>& may_share);
  [[noreturn]] void FailAfterLostTouch(const Error& error) const;

  const Source& source_;
  std::vector<LoadTargets> targets_;
  const Context& context_;
  std::vector<Destination> destinations_;  // They are sorted as their wants are.
  std::vector<Want> wants_;
  Demand demand_;
  SharePlan plan_;
  std::shared_ptr<PeerChannel> channel_;
};

}  // namespace shardkeep
