// Saves checkpoints, and manages the steps of a run.
#pragma once

#include "python/bindings/casters.h"

namespace shardkeep::python {

// Adds the classes Saver, Run, Handle and SignalFlag to `module`, with the functions that guard,
// replace and remove a checkpoint's path.
void BindSaving(nb::module_& module);

}  // namespace shardkeep::python
