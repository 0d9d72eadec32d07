// Follows the steps of a run, for shardkeep.watch.
#pragma once

#include "python/bindings/casters.h"

namespace shardkeep::python {

// Adds the class Watcher, which wraps StepWatcher, to `module`.
void BindWatching(nb::module_& module);

}  // namespace shardkeep::python
