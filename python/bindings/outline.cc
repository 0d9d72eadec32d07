#include "python/bindings/outline.h"

#include <span>

#include <fmt/ranges.h>

#include "ckpt/digest/crc64.h"
#include "convert/containers/torch/nesting_encoder.h"

namespace shardkeep::python {

std::string Outline::FormOfTensor(const Dims& shape) {
  return fmt::format(R"({{"shape":[{}]}})", fmt::join(shape, ","));
}

void Outline::Begin(std::string_view name) {
  if (!members_.empty()) members_ += ',';
  AppendJsonString(name, members_);
  members_ += ':';
}

void Outline::Add(std::string_view name, std::string_view form) {
  Begin(name);
  members_ += form;
}

void Outline::AddContainer(std::string_view name, nb::handle keys) {
  Begin(name);
  members_ += '[';
  for (const nb::handle key : keys) {
    if (members_.back() != '[') members_ += ',';
    if (nb::isinstance<nb::str>(key)) {
      AppendJsonString(Utf8Of(key), members_);
    } else {
      members_ += std::to_string(nb::cast<int64_t>(key));
    }
  }
  members_ += ']';
}

uint64_t Outline::Digest() const { return Crc64(std::as_bytes(std::span(members_))); }

void BindOutline(nb::module_& module) {
  nb::class_<Outline>(module, "Outline")
      .def(nb::init<>())
      .def("add", [](Outline& self, const std::string& name,
                     const std::string& form) { self.Add(name, form); })
      .def("add_tensor", [](Outline& self, const std::string& name,
                            const Dims& shape) { self.Add(name, Outline::FormOfTensor(shape)); })
      .def("add_container", [](Outline& self, const std::string& name,
                               nb::handle keys) { self.AddContainer(name, keys); })
      .def("text", &Outline::Text)
      .def("digest", &Outline::Digest);
}

}  // namespace shardkeep::python
