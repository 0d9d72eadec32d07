#pragma once

#include <memory>

#include "ckpt/context.h"
#include "python/bindings/casters.h"

namespace shardkeep::python {

// A Context whose ranks talk through a shardkeep._channel.Channel, or None for one process. Its
// notes go to Python's logging, and Ctrl-C stops its work. Copies share the ranks.
class Session {
 public:
  Session(const nb::object& channel, double timeout_seconds, int threads);

  const Context& context() const { return context_; }

 private:
  std::shared_ptr<Communicator> communicator_;
  Context context_;
};

}  // namespace shardkeep::python
