// Opens checkpoints, reads from them, and loads them into a State.
#pragma once

#include "ckpt/load.h"
#include "python/bindings/casters.h"
#include "python/bindings/opened.h"

namespace shardkeep::python {

// Returns what this rank sees of a checkpoint when the ranks of `session` load it: its own copy of
// each value that differs.
Opened ForLoad(const Opened& opened, const Session& session, const LoadOptions& options);

// Adds the classes Source, LoadOptions and OrdinaryTensors, and the functions open, load and
// matches_any, to `module`.
void BindLoading(nb::module_& module);

}  // namespace shardkeep::python
