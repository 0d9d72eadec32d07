#include "python/bindings/state_walk.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ckpt/model/naming.h"
#include "convert/containers/torch/nesting.h"
#include "python/bindings/name_table.h"
#include "python/bindings/outline.h"
#include "python/bindings/state.h"
#include "python/bindings/tensor_reader.h"

namespace shardkeep::python {
namespace {

// How many levels of dicts are searched for a tensor, before the package is asked.
constexpr int kLevelsSearched = 3;

bool IsDict(nb::handle value) { return PyDict_CheckExact(value.ptr()); }

// Returns the value of `key` if it is an int that fits 64 bits.
std::optional<int64_t> IntegerKey(nb::handle key) {
  if (!PyLong_CheckExact(key.ptr())) return std::nullopt;
  int overflow = 0;
  const int64_t value = PyLong_AsLongLongAndOverflow(key.ptr(), &overflow);
  return overflow == 0 ? std::optional(value) : std::nullopt;
}

// Returns whether `predicate` is true for a key and item of `dict`.
template <typename Predicate>
bool AnyEntry(nb::handle dict, Predicate predicate) {
  PyObject* key = nullptr;
  PyObject* item = nullptr;
  for (Py_ssize_t at = 0; PyDict_Next(dict.ptr(), &at, &key, &item) != 0;) {
    if (predicate(nb::borrow(key), nb::borrow(item))) return true;
  }
  return false;
}

// Appends `text` as UTF-8. A lone surrogate passes here, since the name may yet be left out.
// Returns whether there is none.
bool AppendText(nb::handle text, std::string& to) {
  Py_ssize_t size = 0;
  if (const char* bytes = PyUnicode_AsUTF8AndSize(text.ptr(), &size)) {
    to.append(bytes, size);
    return true;
  }
  PyErr_Clear();
  to += FromBytes(nb::bytes(text.attr("encode")("utf-8", "surrogatepass")));
  return false;
}

class StateWalk {
 public:
  // Where a container lies in the state.
  struct Scope {
    // The walk does not keep the Flattener, since the two would form a cycle.
    nb::handle flattener;
    bool per_rank = false;
    bool records_keys = false;
    int depth = 0;
  };

  // `rules` is a WalkRules of _flatten.py, which explains its fields.
  explicit StateWalk(const nb::object& rules)
      : description_(rules.attr("description")),
        core_(description_.attr("core")),
        state_(nb::cast<State&>(core_)),
        on_host_(description_.attr("on_host")),
        outline_owner_(rules.attr("outline")),
        outline_(nb::cast<Outline&>(outline_owner_)),
        buffers_(rules.attr("buffers")),
        from_first_rank_(rules.attr("from_first_rank")),
        deferred_(rules.attr("deferred")),
        take_first_(nb::cast<std::vector<std::string>>(rules.attr("take_first"))),
        position_keys_(nb::cast<std::vector<std::string>>(rules.attr("position_keys"))),
        left_out_(rules.attr("left_out")),
        small_bytes_(nb::cast<std::optional<int64_t>>(rules.attr("small_bytes"))) {}

  bool Claim(const nb::str& name) {
    std::string text;
    AppendText(name, text);
    return names_.Claim(text);
  }

  // Returns the first name of the tensor whose `identity` is that of _arrays.identity.
  nb::object FirstName(const nb::str& name, const nb::tuple& identity) {
    std::string text;
    AppendText(name, text);
    const std::optional<std::string_view> first =
        names_.EarlierName(text, nb::cast<uintptr_t>(identity[0]), KindOf(identity[1]));
    return first ? Text(*first) : nb::object(name);
  }

  // Adds the keys and items in `entries`, of the container `name`, which is None for the root.
  // Returns each item's part of the tree, by its key.
  nb::dict AddItems(const Scope& scope, nb::handle name, nb::handle entries) {
    std::string prefix;
    const bool is_text = name.is_none() || AppendText(name, prefix);
    if (!name.is_none()) prefix += '.';
    return AddEntries(scope, prefix, is_text, entries);
  }

  int64_t size_bytes() const { return size_bytes_; }

 private:
  // What is worked out once for each TensorForm.
  struct Known {
    std::optional<uint32_t> layout;
    uint32_t kind = 0;
    int64_t parts_bytes = 0;
    std::string outline;
  };

  static nb::object Text(std::string_view name) {
    // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): it is given the size.
    PyObject* text = PyUnicode_DecodeUTF8(name.data(), std::ssize(name), "surrogatepass");
    if (text == nullptr) throw nb::python_error();
    return nb::steal(text);
  }

  static bool Has(const nb::set& names, std::string_view name) {
    return !names.empty() && names.contains(Text(name));
  }

  // Returns a number that is the same for equal `layouts`.
  uint32_t KindOf(nb::handle layout) {
    return nb::cast<uint32_t>(kinds_.attr("setdefault")(layout, kinds_.size()));
  }

  // `name` holds the start of the items' names, and is changed.
  nb::dict AddEntries(const Scope& scope, std::string& name, bool is_text, nb::handle entries) {
    nb::dict parts;
    const size_t start = name.size();
    for (const nb::handle entry : entries) {
      const nb::tuple pair(entry);
      if (pair.size() != 2) throw nb::value_error("items() must give pairs of a key and a value.");
      const nb::handle key = pair[0];
      const nb::handle item = pair[1];
      if (trace_ != nullptr) trace_->Note(key.ptr());
      name.resize(start);
      bool is_usual = is_text;
      if (const std::optional<int64_t> number = IntegerKey(key)) {
        name += std::to_string(*number);
      } else {
        is_usual =
            AppendText(PyUnicode_CheckExact(key.ptr()) ? key : nb::str(key), name) && is_text;
      }
      nb::object part;
      if (is_usual) part = IsDict(item) ? AddDict(scope, name, item) : AddTensor(scope, name, item);
      if (!part.is_valid()) {
        part = scope.flattener.attr("add_item")(Text(name), item, scope.per_rank, scope.depth);
      }
      if (PyDict_SetItem(parts.ptr(), key.ptr(), part.ptr()) != 0) throw nb::python_error();
    }
    return parts;
  }

  bool HoldsTensor(nb::handle dict, int levels) {
    return AnyEntry(dict, [&](nb::handle, nb::handle item) {
      return IsDict(item) ? levels > 1 && HoldsTensor(item, levels - 1) : reader_.IsTensor(item);
    });
  }

  bool HasOnlyUsualKeys(nb::handle dict) const {
    return !AnyEntry(dict, [&](nb::handle key, nb::handle) {
      if (!PyUnicode_CheckExact(key.ptr())) return !IntegerKey(key);
      return std::ranges::any_of(position_keys_, [&](const std::string& each) {
        return PyUnicode_CompareWithASCIIString(key.ptr(), each.c_str()) == 0;
      });
    });
  }

  // This method and the next return the value's part of the tree, or no object if they leave the
  // value to the package.
  nb::object AddDict(Scope scope, std::string& name, nb::handle dict) {
    if (!left_out_.is_none() || ++scope.depth > kMaxNestingDepth) return {};
    if (!HoldsTensor(dict, kLevelsSearched) || !HasOnlyUsualKeys(dict) || Has(buffers_, name)) {
      return {};
    }
    const size_t size = name.size();
    nb::dict parts = AddEntries(scope, name += '.', true, dict.attr(items_)());
    name.resize(size);
    if (scope.records_keys) outline_.AddContainer(name, parts);
    return parts;
  }

  nb::object AddTensor(const Scope& scope, const std::string& name, nb::handle value) {
    std::optional<LocalTensor> tensor = reader_.Read(value);
    if (!tensor || (scope.per_rank && !tensor->array.is(value))) return {};
    if (!deferred_.empty() && deferred_.contains(Text(name))) return {};
    if (!names_.Claim(name)) return {};
    if (!left_out_.is_none() && !nb::cast<bool>(scope.flattener.attr("takes")(Text(name)))) {
      return left_out_;
    }
    Known& known = KnownOf(*tensor->form);
    const auto address = reinterpret_cast<uintptr_t>(tensor->data);
    const std::optional<std::string_view> first =
        scope.per_rank ? std::nullopt : names_.EarlierName(name, address, known.kind);
    if (first) {
      scope.flattener.attr("add_alias")(Text(name), Text(*first));
    } else {
      AddMemory(scope, name, value, *tensor, known);
    }
    if (scope.records_keys && !scope.per_rank) outline_.Add(name, known.outline);
    return nb::borrow(Py_False);
  }

  Known& KnownOf(const TensorForm& form) {
    if (form.number >= known_.size()) known_.resize(form.number + 1);
    Known& known = known_[form.number];
    if (known.outline.empty()) {
      known.kind = KindOf(form.in_python.attr("identity"));
      known.outline = Outline::FormOfTensor(form.shape);
    }
    return known;
  }

  void AddLayout(const TensorForm& form, Known& known) {
    StateRecord::Layout layout{form.dtype, form.shape, {}, form.is_on_gpu};
    for (const auto& [box, offset_bytes] : form.parts) {
      layout.parts.push_back({box, form.is_on_gpu ? RowMajorStrides(box.shape) : form.strides,
                              form.is_on_gpu ? known.parts_bytes : offset_bytes});
      known.parts_bytes += ByteCount(form.dtype, ElementCount(box.shape));
    }
    known.layout = state_.record->AddLayout(std::move(layout));
  }

  void AddMemory(const Scope& scope, const std::string& name, nb::handle value, LocalTensor& tensor,
                 Known& known) {
    const TensorForm& form = *tensor.form;
    if (!known.layout) AddLayout(form, known);
    const uint32_t layout = *known.layout;
    std::byte* data = tensor.data;
    if (form.is_on_gpu) {
      TorchMemory& device = state_.DeviceFor(
          description_.attr("hold_on_gpu")(Text(name), tensor.array, form.in_python.attr("parts")));
      for (const TensorForm::Part& part : form.parts) {
        std::byte* const start = device.Place(ByteCount(form.dtype, ElementCount(part.box.shape)));
        if (&part == form.parts.data()) data = start;
      }
    } else {
      on_host_.append(tensor.array);
      state_.storages.push_back(std::move(tensor.storage));
    }
    const bool take_first =
        Has(from_first_rank_, name) || (!take_first_.empty() && MatchesAnyGlob(take_first_, name));
    state_.record->AddTensor(name, layout, data, {scope.per_rank, take_first});
    size_bytes_ += form.size_bytes;
    if (small_bytes_ && form.size_bytes > *small_bytes_) {
      scope.flattener.attr("leave_to_background")(Text(name), value, tensor.array);
    }
  }

  nb::object description_;
  nb::object core_;
  State& state_;
  nb::list on_host_;
  nb::object outline_owner_;
  Outline& outline_;
  nb::set buffers_;
  nb::set from_first_rank_;
  nb::dict deferred_;
  std::vector<std::string> take_first_;
  std::vector<std::string> position_keys_;
  nb::object left_out_;
  std::optional<int64_t> small_bytes_;

  nb::object items_ = nb::steal(PyUnicode_InternFromString("items"));
  // What speeds up the next walk takes 200 bytes for each tensor. It is kept only once another
  // walk is likely, which is after a background save or any second one.
  AddressTrace* trace_ = small_bytes_ || state_.number > 1 ? &state_.record->trace() : nullptr;
  TensorReader reader_{trace_};
  NameTable own_names_{nullptr};
  NameTable& names_ = trace_ != nullptr ? state_.record->claims() : own_names_;
  nb::dict kinds_;
  std::vector<Known> known_;  // The index is the form's number.
  int64_t size_bytes_ = 0;
};

}  // namespace

void BindStateWalk(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<StateWalk>(module, "StateWalk")
      .def(nb::init<const nb::object&>())
      .def("claim", &StateWalk::Claim)
      .def("first_name", &StateWalk::FirstName)
      .def(
          "add_items",
          [](StateWalk& self, nb::handle flattener, nb::handle name, nb::handle entries,
             bool per_rank, bool records_keys, int depth) {
            return self.AddItems({flattener, per_rank, records_keys, depth}, name, entries);
          },
          "flattener"_a, "name"_a.none(), "entries"_a, "per_rank"_a, "records_keys"_a, "depth"_a)
      .def_prop_ro("size_bytes", &StateWalk::size_bytes);
}

}  // namespace shardkeep::python
