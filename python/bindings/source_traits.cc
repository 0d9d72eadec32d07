#include "python/bindings/source_traits.h"

#include <string>

namespace shardkeep::python {

SourceTraits TraitsOf(const Source& source) {
  const std::string& format = source.contents().format;
  const bool is_native = format == "shardkeep";
  const bool is_torch = format == "torch";
  const bool is_dcp = format == "dcp";
  return {.is_native = is_native,
          .is_torch_loadable = is_torch,
          .keeps_key_order = is_native || is_torch,
          .records_array_types = is_native,
          .stringifies_keys = is_dcp,
          .drops_empty_dicts = is_dcp,
          .drops_ties = is_dcp,
          .has_file_per_rank = is_dcp};
}

void BindSourceTraits(nb::module_& module) {
  nb::class_<SourceTraits>(module, "SourceTraits")
      .def_ro("is_native", &SourceTraits::is_native)
      .def_ro("is_torch_loadable", &SourceTraits::is_torch_loadable)
      .def_ro("keeps_key_order", &SourceTraits::keeps_key_order)
      .def_ro("records_array_types", &SourceTraits::records_array_types)
      .def_ro("stringifies_keys", &SourceTraits::stringifies_keys)
      .def_ro("drops_empty_dicts", &SourceTraits::drops_empty_dicts)
      .def_ro("drops_ties", &SourceTraits::drops_ties)
      .def_ro("has_file_per_rank", &SourceTraits::has_file_per_rank);
}

}  // namespace shardkeep::python
