#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "ckpt/abandoned_steps.h"
#include "ckpt/context.h"

namespace shardkeep {

// Follows a run that another process writes. It is not collective, and serves one thread at a time.
//
// It returns each complete step once: first those that are there, and then each as it commits. A
// number comes again if it is saved again, and numbers fall if the job goes back. A step that is
// pruned or abandoned before its turn is passed over. A look at the run lists it and asks for the
// status of each manifest, and reads only the manifests that are new.
class StepWatcher {
 public:
  // `run` need not exist yet. Steps up to `after` are passed over if they are there already.
  // Throws Error (kInvalidArgument) if `run` is a URL, a file or a checkpoint.
  explicit StepWatcher(std::string run, Context context = {},
                       std::optional<int64_t> after = std::nullopt);

  // Returns the next step, or nothing if none has come within `timeout`. While it waits it calls
  // Context::progress with zeros, which can end the wait by throwing.
  std::optional<int64_t> Next(Timeout timeout = Timeout::max());

 private:
  using Clock = std::chrono::steady_clock;

  struct Known {
    FileInfo manifest;
    std::set<uint64_t> save_ids;  // These saves have been returned or passed over.
    // A step that is damaged or unreadable may still be on its way here, and is tried again.
    std::optional<Clock::time_point> retry_at;
    int retries = 0;
  };

  void Look();
  // Returns whether `step` is complete, and holds a save that has not been returned.
  bool IsNew(int64_t step);
  std::optional<int64_t> TakePending();

  std::string run_;
  Context context_;
  std::map<int64_t, Known> known_;
  std::set<int64_t> pending_;  // Their manifests are new.
  SavedSteps abandoned_;       // All that any manifest has listed.
  Clock::time_point next_look_;
};

}  // namespace shardkeep
