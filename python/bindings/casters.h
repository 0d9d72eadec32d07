// Includes nanobind with the conversions that the module uses. All of its files must see the same
// ones.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <string>
#include <string_view>

namespace shardkeep::python {

namespace nb = nanobind;

inline std::string FromBytes(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

inline nb::bytes ToBytes(std::string_view bytes) { return nb::bytes(bytes.data(), bytes.size()); }

// Returns `text` as a str. It may hold a path, which need not be UTF-8.
inline nb::str ToText(std::string_view text) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): it is given the size.
  PyObject* decoded = PyUnicode_DecodeFSDefaultAndSize(text.data(), std::ssize(text));
  if (decoded == nullptr) throw nb::python_error();
  return nb::steal<nb::str>(decoded);
}

// Returns the str `text` as UTF-8, which lives as long as it does.
inline std::string_view Utf8Of(nb::handle text) {
  Py_ssize_t size = 0;
  const char* bytes = PyUnicode_AsUTF8AndSize(text.ptr(), &size);
  if (bytes == nullptr) throw nb::python_error();
  return {bytes, static_cast<size_t>(size)};
}

// Returns the bytes of the str `text`. This undoes ToText.
inline std::string FromText(nb::handle text) {
  PyObject* encoded = PyUnicode_EncodeFSDefault(text.ptr());
  if (encoded == nullptr) throw nb::python_error();
  return FromBytes(nb::steal<nb::bytes>(encoded));
}

}  // namespace shardkeep::python
