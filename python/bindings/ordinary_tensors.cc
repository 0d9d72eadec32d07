#include "python/bindings/ordinary_tensors.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ckpt/load.h"
#include "python/bindings/state.h"
#include "python/bindings/tensor_reader.h"

namespace shardkeep::python {
namespace {

using namespace nb::literals;

// Returns the text of a key that is exactly a str or an int, and a null object for any other.
nb::object TextOfKey(nb::handle key) {
  if (PyUnicode_CheckExact(key.ptr())) return nb::borrow(key);
  return PyLong_CheckExact(key.ptr()) ? nb::str(key) : nb::object();
}

// Collects the torch tensors and DTensors that a load asks for under the name of a
// stored tensor. Whatever it declines or gives back is left to the package's TensorRequests, which
// also raises all errors. It keeps the memory of the tensors alive.
class OrdinaryTensors {
 public:
  // `stored` has the package's Entry for each name. `claimed` has the names that the state has
  // used, and gains those that are taken here.
  OrdinaryTensors(nb::dict stored, nb::set claimed, const LoadOptions& options)
      : stored_(std::move(stored)), claimed_(std::move(claimed)), options_(options) {}

  // Returns the number of tensors that have been taken and selected, which numbers the next.
  size_t count() const { return taken_.size(); }

  // Takes `value` as the tensor `name`, or changes nothing and returns false.
  bool Take(nb::handle name, nb::handle value) { return IsOrdinary(value) && Claim(name, value); }

  // Takes the items from an iterator of keys and items, and returns the first pair that it
  // declines, or None at the end. `prefix` is the container's name and a dot.
  nb::object TakeUntilOther(const nb::str& prefix, nb::handle pairs) {
    for (const nb::handle pair : pairs) {
      const nb::object value = pair[1];
      const nb::object key = IsOrdinary(value) ? TextOfKey(pair[0]) : nb::object();
      if (!key.is_valid() || !Claim(prefix + key, value)) return nb::borrow(pair);
    }
    return nb::none();
  }

  // Finds the tensors' memory, and gives back those that are unusual after all. It is called after
  // the walk, since a module's state_dict() may move or free the memory of tensors that came
  // before.
  nb::list Locate() {
    nb::list unusual;
    for (size_t number = 0; number < taken_.size(); ++number) {
      std::optional<LocalTensor>& local = taken_[number].local;
      local = reader_.Read(taken_[number].value);
      if (!local) GiveBack(number, unusual);
    }
    return unusual;
  }

  // Gives back the tensors that may be tied, since they begin where another does or at one of
  // `addresses`.
  nb::list GiveBackShared(std::vector<uintptr_t> addresses) {
    for (const Taken& each : taken_) {
      if (each.local) addresses.push_back(each.address());
    }
    std::ranges::sort(addresses);
    std::vector<uintptr_t> repeated;
    for (size_t i = 1; i < addresses.size(); ++i) {
      if (addresses[i] == addresses[i - 1]) repeated.push_back(addresses[i]);
    }
    nb::list shared;
    for (size_t number = 0; number < taken_.size(); ++number) {
      if (taken_[number].local && std::ranges::binary_search(repeated, taken_[number].address())) {
        GiveBack(number, shared);
      }
    }
    return shared;
  }

  // Adds the tensors that remain on the host to `state`, and returns their local tensors. They
  // bypass its record, since the state of a load is never described again. The second result has
  // the name, the local tensor and the Form of each that is on a GPU.
  std::pair<nb::list, nb::list> AddTo(State& state) const {
    nb::list on_host;
    nb::list on_gpus;
    const TensorOptions options{.replicas = Replicas::kKeepAll};
    for (const Taken& each : taken_) {
      if (!each.local) continue;
      const TensorForm& form = *each.local->form;
      if (form.is_on_gpu) {
        on_gpus.append(nb::make_tuple(each.name, each.local->array, form.in_python));
        continue;
      }
      state.dict.AddPieces(std::string(Utf8Of(each.name)), form.dtype, form.shape,
                           form.PiecesAt(each.local->data), options);
      on_host.append(each.local->array);
    }
    return {on_host, on_gpus};
  }

 private:
  struct Taken {
    nb::object name;
    nb::object value;
    std::optional<LocalTensor> local;  // It is empty before Locate, and once it is given back.

    uintptr_t address() const { return reinterpret_cast<uintptr_t>(local->data); }
  };

  bool IsOrdinary(nb::handle value) {
    const nb::object array = reader_.ArrayOf(value);
    // The package must meet a tensor on the meta device during the walk, to name its module.
    return array.is_valid() && nb::getattr(array, is_meta_).is(Py_False);
  }

  bool Claim(nb::handle name, nb::handle value) {
    const nb::handle entry = PyDict_GetItem(stored_.ptr(), name.ptr());
    if (!entry.is_valid() || entry[1].is_none() || claimed_.contains(name)) return false;
    // The stored name is the same text unless it is renamed, and is kept in place of a second one.
    const nb::object stored_name = entry[0];
    if (options_.rename.empty()) name = stored_name;
    claimed_.add(name);
    const bool has_patterns = !options_.include.empty() || !options_.exclude.empty();
    if (!has_patterns || options_.Selects(nb::cast<std::string>(name))) {
      taken_.push_back({nb::borrow(name), nb::borrow(value), std::nullopt});
    }
    return true;
  }

  // Appends the number, the name and the value of a tensor to `list`, and forgets the tensor.
  void GiveBack(size_t number, nb::list& list) {
    list.append(nb::make_tuple(number, taken_[number].name, taken_[number].value));
    taken_[number].local.reset();
  }

  nb::dict stored_;
  nb::set claimed_;
  LoadOptions options_;
  nb::object is_meta_ = nb::steal(PyUnicode_InternFromString("is_meta"));
  TensorReader reader_;
  std::vector<Taken> taken_;
};

}  // namespace

void BindOrdinaryTensors(nb::module_& module) {
  nb::class_<OrdinaryTensors>(module, "OrdinaryTensors")
      .def(nb::init<nb::dict, nb::set, const LoadOptions&>())
      .def_prop_ro("count", &OrdinaryTensors::count)
      .def("take", &OrdinaryTensors::Take, "name"_a, "value"_a.none())
      .def("take_until_other", &OrdinaryTensors::TakeUntilOther)
      .def("locate", &OrdinaryTensors::Locate)
      .def("give_back_shared", &OrdinaryTensors::GiveBackShared)
      .def("add_to", &OrdinaryTensors::AddTo);
}

}  // namespace shardkeep::python
