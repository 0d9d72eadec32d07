#pragma once

#include <memory>

#include "ckpt/dist/communicator.h"
#include "ckpt/save_report.h"

namespace shardkeep {

class SaveOutcome;

// An asynchronous save. Copies refer to the same save, and may outlive its Saver. No method is
// collective, and all are safe from any thread. One made without a save counts as finished.
//
// The last copy to go calls WaitUntilCopied. So a handle that is declared after the tensors keeps
// an exception from freeing them under a background copy.
class SaveHandle {
 public:
  SaveHandle() = default;

  // Returns once the save no longer reads the tensors. It never throws, even if the save has
  // failed: the ranks would hear of that at different points.
  void WaitUntilCopied() const;

  // Returns once the checkpoint is on disk, or throws the Error that every rank gets. Each call
  // returns the same report.
  SaveReport Wait() const;

  // Whether Wait would return or throw at once, after waiting for that up to `timeout`. Ranks may
  // get different answers.
  bool IsDone(Timeout timeout = {}) const;

 private:
  friend class Saver;
  explicit SaveHandle(const std::shared_ptr<SaveOutcome>& outcome);

  std::shared_ptr<SaveOutcome> outcome_;
};

}  // namespace shardkeep
