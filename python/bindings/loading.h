// Opens checkpoints, reads from them, and loads them into a State.
#pragma once

#include "ckpt/load.h"
#include "python/bindings/casters.h"
#include "python/bindings/opened.h"

namespace shardkeep::python {

Opened ForLoad(const Opened& opened, const Session& session, const LoadOptions& options);

// Adds the classes Source and LoadOptions, and the functions open, load and matches_any, to
// `module`.
void BindLoading(nb::module_& module);

}  // namespace shardkeep::python
