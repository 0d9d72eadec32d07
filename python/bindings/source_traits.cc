#include "python/bindings/source_traits.h"

#include "convert/formats/table.h"

namespace shardkeep::python {

SourceTraits TraitsOf(const Source& source) {
  const FormatTraits& format = shardkeep::TraitsOf(source.contents());
  return {.is_native = format.is_native,
          .is_torch_loadable = format.is_torch_loadable,
          .keeps_key_order = format.keeps_key_order,
          .records_array_types = format.is_native,
          .stringifies_keys = format.flattens_containers,
          .drops_empty_dicts = format.flattens_containers,
          .drops_ties = format.flattens_containers,
          .has_file_per_rank = format.has_file_per_rank};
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
