// The inner loop of the package's Flattener, in _saving/_flatten.py.
//
// It adds ordinary tensors, and the plain dicts that hold them, exactly as the Flattener would, and
// hands every other value back to it. tests/python/test_fast_walk.py compares the two.
#pragma once

#include "python/bindings/casters.h"

namespace shardkeep::python {

// Adds the class StateWalk to `module`.
void BindStateWalk(nb::module_& module);

}  // namespace shardkeep::python
