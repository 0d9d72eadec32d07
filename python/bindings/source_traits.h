// What the Python package has to know about a checkpoint's format, so that it never names one.
#pragma once

#include "ckpt/model/source.h"
#include "python/bindings/casters.h"

namespace shardkeep::python {

struct SourceTraits {
  bool is_native = false;            // Shardkeep's own format holds the checkpoint.
  bool is_torch_loadable = false;    // torch.load reads the checkpoint.
  bool keeps_key_order = false;      // A dict's keys come back in the order of the save.
  bool records_array_types = false;  // Each tensor is known to have been NumPy's or torch's.
  bool stringifies_keys = false;     // A dict's integer keys come back as strings.
  bool drops_empty_dicts = false;    // An empty dict leaves no trace.
  bool drops_ties = false;           // Two names of one tensor are stored as two tensors.
  bool has_file_per_rank = false;    // The names of the files show how many ranks saved them.
};

// Returns the traits of the format that `source` was opened from.
SourceTraits TraitsOf(const Source& source);

// Adds the class SourceTraits to `module`.
void BindSourceTraits(nb::module_& module);

}  // namespace shardkeep::python
