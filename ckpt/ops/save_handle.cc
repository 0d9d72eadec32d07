#include "ckpt/native/exit_wait.h"
#include "ckpt/native/save_outcome.h"
#include "ckpt/saver.h"

namespace shardkeep {

// The handles share a reference count of their own, apart from the Saver's, so that the last handle
// to be destroyed waits for the copy.
SaveHandle::SaveHandle(const std::shared_ptr<SaveOutcome>& outcome)
    : outcome_(outcome.get(), [outcome](SaveOutcome*) { outcome->AwaitCopy(); }) {
  WaitAtExit(outcome);
}

void SaveHandle::WaitUntilCopied() const {
  if (outcome_) outcome_->AwaitCopy();
}

SaveReport SaveHandle::Wait() const {
  if (!outcome_) return {};
  if (const std::optional<Error>& error = outcome_->AwaitEnd()) {
    outcome_->Collect();
    throw Error(*error);
  }
  return outcome_->report();
}

bool SaveHandle::IsDone(Timeout timeout) const {
  return !outcome_ || outcome_->EndsWithin(timeout);
}

}  // namespace shardkeep
