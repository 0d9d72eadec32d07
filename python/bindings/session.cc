#include "python/bindings/session.h"

#include <mutex>
#include <utility>

#include "python/bindings/calls.h"
#include "python/bindings/channel.h"

namespace shardkeep::python {

// The last report of progress, which any of the engine's threads may make.
struct Session::Progress {
  std::mutex mutex;
  std::pair<int64_t, int64_t> last;

  void Report(int64_t done_bytes, int64_t total_bytes) {
    if (total_bytes > 0) {
      const std::lock_guard lock(mutex);
      last = {done_bytes, total_bytes};
    }
    CheckSignals(done_bytes, total_bytes);
  }
};

std::pair<int64_t, int64_t> Session::TakeProgress() const {
  const std::lock_guard lock(progress_->mutex);
  return std::exchange(progress_->last, {});
}

Session::Session(const nb::object& channel, double timeout_seconds, int threads)
    : progress_(std::make_shared<Progress>()),
      context_{.threads = threads,
               .timeout = Timeout(static_cast<int64_t>(timeout_seconds * 1000)),
               .progress = std::bind_front(&Progress::Report, progress_),
               .on_note = LogNote} {
  if (channel.is_none()) return;
  communicator_ =
      std::make_shared<Channel>(nb::cast<const Channel&>(channel).ForContext(context_.timeout));
  context_.communicator = communicator_.get();
}

}  // namespace shardkeep::python
