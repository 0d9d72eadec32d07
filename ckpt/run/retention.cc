#include "ckpt/run/retention.h"

#include "ckpt/base/fail.h"

namespace shardkeep {

void CheckRetention(const Retention& retention) {
  if (retention.keep_last < 0 || retention.keep_every < 0) {
    Fail(ErrorKind::kInvalidArgument, "keep_last is {} and keep_every {}; neither may be negative.",
         retention.keep_last, retention.keep_every);
  }
  if (retention.keep_last == 0 && retention.keep_every > 0) {
    Fail(ErrorKind::kInvalidArgument,
         "keep_every has no effect while all steps are kept. Set keep_last to 1 or more.");
  }
  if (retention.keep_best.value_or(0) < 0) {
    Fail(ErrorKind::kInvalidArgument, "keep_best is {}, but may not be negative.",
         retention.keep_best.value_or(0));
  }
  if (retention.keep_last == 0 && retention.keep_best.value_or(0) > 0) {
    Fail(ErrorKind::kInvalidArgument,
         "keep_best has no effect while all steps are kept. Also say how many of the newest steps "
         "to keep, which is at least 1.");
  }
}

}  // namespace shardkeep
