// Python's objects as Values, and back. The plain kinds are converted here, and all that is tagged
// by shardkeep._state._values.
#pragma once

#include "ckpt/model/value.h"
#include "python/bindings/casters.h"

namespace shardkeep::python {

Value ToValue(nb::handle object);

// `use_torch` says whether tensors inside the value become torch's or NumPy's.
nb::object FromValue(const Value& value, bool use_torch);

}  // namespace shardkeep::python
