#pragma once

#include "ckpt/load.h"
#include "python/bindings/casters.h"
#include "python/bindings/opened.h"

namespace shardkeep::python {

// Opening a checkpoint, reading from it, and Load.
// Returns what this rank sees of a checkpoint when the ranks of `session` load it: its own copy of
// each value that differs.
Opened ForLoad(const Opened& opened, const Session& session, const LoadOptions& options);

void BindLoading(nb::module_& module);

}  // namespace shardkeep::python
