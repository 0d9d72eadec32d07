// Gives the engine the ranks, the notes and the progress reports of a call from Python.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include "ckpt/context.h"
#include "python/bindings/casters.h"

namespace shardkeep::python {

// A Context whose ranks talk through `channel`, a Channel, or None for one process.
// Its notes go to Python's logging, and Ctrl-C stops its work. Copies share the ranks.
class Session {
 public:
  Session(const nb::object& channel, double timeout_seconds, int threads);

  const Context& context() const { return context_; }

  // Returns the bytes done and the total, as any thread has last reported them, and forgets them.
  std::pair<int64_t, int64_t> TakeProgress() const;

 private:
  struct Progress;

  std::shared_ptr<Progress> progress_;
  std::shared_ptr<Communicator> communicator_;
  Context context_;
};

}  // namespace shardkeep::python
