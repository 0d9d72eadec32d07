#include "python/bindings/state.h"

#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/containers/torch/rebuild.h"
#include "python/bindings/values.h"

namespace shardkeep::python {
namespace {

using namespace nb::literals;

constexpr int kPinnedHostDevice = 3;  // This is DLPack's kDLCUDAHost.

// Adds the tensor `name` of the whole `shape`, which has `pieces` here.
void AddPieces(State& state, const std::string& name, DType dtype, const Dims& shape,
               std::vector<Piece> pieces, bool is_on_device, StateRecord::Options options) {
  auto* const data = static_cast<std::byte*>(pieces.empty() ? nullptr : pieces[0].data);
  StateRecord::Layout layout{dtype, FromTorchDims(dtype, shape), {}, is_on_device};
  for (Piece& piece : pieces) {
    layout.parts.push_back(
        {std::move(piece.box), std::move(piece.strides),
         reinterpret_cast<intptr_t>(piece.data) - reinterpret_cast<intptr_t>(data)});
  }
  state.record->AddTensor(name, state.record->AddLayout(std::move(layout)), data, options);
}

// Returns all of `array` as a Piece, counted in elements of `dtype`. Python counts F4 in pairs, as
// torch does. Throws Error if the array is not host memory of that dtype.
Piece WholeArray(const std::string& name, DType dtype, const HostArray& array) {
  const Dims shape(array.shape_ptr(), array.shape_ptr() + array.ndim());
  Dims strides(array.stride_ptr(), array.stride_ptr() + array.ndim());
  const bool is_on_host =
      array.device_type() == nb::device::cpu::value || array.device_type() == kPinnedHostDevice;
  if (!is_on_host || array.dtype().bits != BitsPerElement(dtype) * ElementsPerPack(dtype)) {
    Fail(ErrorKind::kInvalidArgument, "tensor {} is not host memory of dtype {}.", Quoted(name),
         DTypeName(dtype));
  }
  if (dtype == DType::kF4) {
    if (shape.empty() || (strides.back() != 1 && shape.back() > 1)) {
      Fail(ErrorKind::kUnsupported,
           "tensor {} has 4-bit values that do not lie in rows. Make it contiguous.", Quoted(name));
    }
    for (size_t d = 0; d + 1 < strides.size(); ++d) strides[d] *= 2;
    strides.back() = 1;
  }
  return {WholeBox(FromTorchDims(dtype, shape)), const_cast<void*>(array.data()), strides};
}

// Adds the tensor `name` of the whole `shape`. Each of `parts` is a Part of the package's
// _layout.py, which places a box of `array` in the tensor. Without an array, this rank holds none
// of it.
void AddTensor(State& state, const std::string& name, const std::string& dtype_name,
               const Dims& shape, const std::optional<HostArray>& array, const nb::tuple& parts,
               bool per_rank, bool take_first, bool is_snapshot) {
  const DType dtype = ParseDType(dtype_name).value();
  std::vector<Piece> pieces;
  if (array) {
    const Piece whole = WholeArray(name, dtype, state.arrays.emplace_back(*array));
    for (const nb::handle part : parts) {
      const auto dims = [&](int field) {
        return FromTorchDims(dtype, nb::cast<Dims>(part[field]));
      };
      const Box local{dims(0), dims(2)};
      if (!FitsIn(local, whole.box.shape)) {
        Fail(ErrorKind::kInvalidArgument, "tensor {}: its local array of shape {} has no part {}.",
             Quoted(name), FormatShape(whole.box.shape), FormatShape(local.shape));
      }
      pieces.push_back(SubPiece(whole, dtype, local));
      pieces.back().box.offset = dims(1);
    }
  }
  AddPieces(state, name, dtype, shape, std::move(pieces), false,
            {per_rank, take_first, is_snapshot});
}

// Adds the tensor `name` as AddTensor does, but with its `parts` on a GPU. They are the tensors
// that were last appended to `tensors`, the one DeviceTensors of `state`.
void AddDeviceTensor(State& state, const std::string& name, const std::string& dtype_name,
                     const Dims& shape, const nb::object& tensors, const nb::tuple& parts,
                     bool per_rank, bool take_first) {
  TorchMemory& device = state.DeviceFor(tensors);
  const DType dtype = ParseDType(dtype_name).value();
  std::vector<Piece> pieces;
  for (const nb::handle part : parts) {
    const Box box{FromTorchDims(dtype, nb::cast<Dims>(part[1])),
                  FromTorchDims(dtype, nb::cast<Dims>(part[2]))};
    pieces.push_back(DensePiece(box, device.Place(ByteCount(dtype, ElementCount(box.shape)))));
  }
  AddPieces(state, name, dtype, shape, std::move(pieces), true, {per_rank, take_first});
}

void SetObject(State& state, const std::string& name, nb::handle value, bool per_rank,
               bool take_first) {
  state.record->SetObject(name, ToValue(value), {per_rank, take_first});
}

// Returns all that `state` says about each name, apart from the objects' values, so that tests can
// compare two descriptions. It ends the description.
std::vector<std::string> Listing(const State& state) {
  const StateDict& dict = state.Finished();
  std::vector<std::string> lines;
  for (const auto& [name, tensor] : dict.tensors()) {
    lines.push_back(fmt::format("{} {} {} {} {}", name, FormatType(tensor.info), tensor.per_rank,
                                static_cast<int>(tensor.replicas), tensor.is_snapshot));
  }
  for (const auto& [name, target] : dict.aliases()) {
    lines.push_back(fmt::format("{} is {}", name, target));
  }
  for (const auto& [name, object] : dict.objects()) {
    lines.push_back(
        fmt::format("{} {} {}", name, object.per_rank, static_cast<int>(object.replicas)));
  }
  return lines;
}

}  // namespace

TorchMemory& State::DeviceFor(const nb::object& tensors) {
  if (!device) {
    device_tensors = tensors;
    device = record->OpenDevice(tensors);
  }
  return *device;
}

void BindState(nb::module_& module) {
  using Kept = std::shared_ptr<StateRecord>;
  nb::class_<Kept>(module, "StateRecord")
      .def("__init__", [](Kept* self) { new (self) Kept(std::make_shared<StateRecord>()); })
      .def_prop_ro("added_count", [](const Kept& self) { return self->added_count(); });
  nb::class_<State>(module, "State")
      .def(nb::init<>())
      .def(nb::init<const Kept&>())
      .def("add_tensor", AddTensor, "name"_a, "dtype"_a, "shape"_a, "array"_a.noconvert().none(),
           "parts"_a, "per_rank"_a, "take_first"_a, "is_snapshot"_a)
      .def("listing", Listing)
      .def("add_device_tensor", AddDeviceTensor)
      .def("add_alias", [](State& state, const std::string& name,
                           const std::string& target) { state.record->AddAlias(name, target); })
      .def("set_object", SetObject, "name"_a, "value"_a.none(), "per_rank"_a, "take_first"_a)
      .def("object", [](const State& state, const std::string& name, bool use_torch) {
        return FromValue(state.dict.object(name), use_torch);
      });
}

}  // namespace shardkeep::python
