// Converts between Python's objects and Values. The plain kinds are converted here, and the
// package's _values.py converts all others to and from tagged values.
#pragma once

#include "ckpt/model/value.h"
#include "python/bindings/casters.h"

namespace shardkeep::python {

// Returns `object` as a Value. Throws if it cannot be stored, holds itself, or is nested too deep.
Value ToValue(nb::handle object);

// Returns `value` as a Python object. `use_torch` says whether tensors inside it become torch's or
// NumPy's.
nb::object FromValue(const Value& value, bool use_torch);

}  // namespace shardkeep::python
