#include "python/bindings/tensor_reader.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

namespace shardkeep::python {
namespace {

using DlTensor = nb::dlpack::dltensor;

// The table of functions that DLPack 1.2 and later define for reading a tensor without a capsule.
struct DlExchange {
  uint32_t major_version;
  uint32_t minor_version;
  void* older_table;
  void* allocate;
  void* export_owned;
  void* import_owned;
  int (*export_borrowed)(void* object, DlTensor* tensor);
};

// More types than this in one state are not remembered, and count as unusual.
constexpr size_t kMostTypes = 64;

nb::object Interned(const char* text) { return nb::steal(PyUnicode_InternFromString(text)); }

nb::object Checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

nb::object Attribute(nb::handle object, nb::handle name) {
  return Checked(PyObject_GetAttr(object.ptr(), name.ptr()));
}

// Calls `method`, which was taken from the class of `object`.
nb::object CallMethod(nb::handle object, nb::handle method) {
  PyObject* const self = object.ptr();
  return Checked(PyObject_Vectorcall(method.ptr(), &self, 1, nullptr));
}

int64_t ToInteger(nb::handle number) {
  const int64_t value = PyLong_AsLongLong(number.ptr());
  if (value == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  return value;
}

int64_t AddressOf(nb::handle object) { return reinterpret_cast<intptr_t>(object.ptr()); }

}  // namespace

struct TensorReader::Torch {
  Torch() {
    const nb::object table = package.attr("DLPACK_EXCHANGE");
    if (PyCapsule_IsValid(table.ptr(), "dlpack_exchange_api") == 0) return;
    const auto* exchange =
        static_cast<const DlExchange*>(PyCapsule_GetPointer(table.ptr(), "dlpack_exchange_api"));
    if (exchange->major_version == 1) export_borrowed = exchange->export_borrowed;
  }

  // Fills `tensor`, whose shape and strides last as long as `array` is unchanged and the result
  // lives.
  nb::object Export(nb::handle array, DlTensor& tensor) const {
    if (export_borrowed != nullptr) {
      if (export_borrowed(array.ptr(), &tensor) != 0) throw nb::python_error();
      return {};
    }
    nb::object capsule = to_dlpack(array);
    const void* managed = PyCapsule_GetPointer(capsule.ptr(), "dltensor");
    if (managed == nullptr) throw nb::python_error();
    tensor = *static_cast<const DlTensor*>(managed);
    return capsule;
  }

  nb::object package = nb::module_::import_("shardkeep._state._tensors");
  nb::object to_dlpack = package.attr("to_dlpack");
  decltype(DlExchange::export_borrowed) export_borrowed = nullptr;

  nb::object is_conj = package.attr("torch").attr("Tensor").attr("is_conj");
  nb::object is_neg = package.attr("torch").attr("Tensor").attr("is_neg");
  nb::object untyped_storage = package.attr("torch").attr("Tensor").attr("untyped_storage");
  nb::object nbytes = package.attr("torch").attr("UntypedStorage").attr("nbytes");

  nb::object dim = Interned("dim");
  nb::object dtype = Interned("dtype");
  nb::object is_cpu = Interned("is_cpu");
  nb::object local_tensor = Interned("_local_tensor");
  nb::object mesh = Interned("mesh");
  nb::object placements = Interned("placements");
  nb::object shape = Interned("shape");
  nb::object spec = Interned("_spec");
  nb::object split_factor = Interned("split_factor");
  nb::object strided_order = Interned("use_strided_shard_as_shard_order");
  nb::object tensor_meta = Interned("tensor_meta");
};

std::vector<Piece> TensorForm::PiecesAt(std::byte* data) const {
  std::vector<Piece> pieces;
  pieces.reserve(parts.size());
  for (const Part& part : parts) pieces.push_back({part.box, data + part.offset_bytes, strides});
  return pieces;
}

TensorReader::TensorReader(AddressTrace* trace) : trace_(trace) {}
TensorReader::~TensorReader() = default;

size_t TensorReader::SignatureHash::operator()(const Signature& signature) const {
  uint64_t hash = 0;
  for (const int64_t word : signature) hash = (hash * 1000003) + static_cast<uint64_t>(word);
  return hash;
}

TensorReader::Kind TensorReader::KindOf(nb::handle value) {
  const nb::handle type = value.type();
  for (const auto& [known, kind] : kinds_) {
    if (known.is(type)) return kind;
  }
  if (kinds_.size() == kMostTypes) return Kind::kOther;
  const nb::object ask = nb::module_::import_("shardkeep._state._arrays").attr("reader_kind");
  const auto kind = static_cast<Kind>(nb::cast<uint8_t>(ask(type)));
  if (kind != Kind::kOther && !torch_) torch_ = std::make_unique<Torch>();
  kinds_.emplace_back(nb::borrow(type), kind);
  return kind;
}

void TensorReader::NoteWrapper(nb::handle object) const {
  // These objects are larger than their header, which the pointer usually follows.
  const void* wrapped = nullptr;
  std::memcpy(static_cast<void*>(&wrapped), object.ptr() + 1, sizeof(wrapped));
  Note(object.ptr());
  Note(wrapped);
}

bool TensorReader::ReadArray(LocalTensor& tensor) {
  const Torch& torch = *torch_;
  DlTensor raw;
  const nb::object capsule = torch.Export(tensor.array, raw);
  if (raw.data == nullptr || (raw.ndim > 0 && raw.strides == nullptr)) return false;
  tensor.data = static_cast<std::byte*>(raw.data) + raw.byte_offset;
  signature_.push_back(raw.ndim);
  for (int32_t d = 0; d < raw.ndim; ++d) {
    signature_.push_back(raw.shape[d]);
    signature_.push_back(raw.strides[d]);
  }
  signature_.push_back(raw.device.device_type);
  signature_.push_back(Attribute(tensor.array, torch.is_cpu).is(Py_True) ? 1 : 0);
  // DLPack gives torch's integers of fewer than 8 bits the dtypes of bytes.
  signature_.push_back(raw.dtype.bits <= 8
                           ? AddressOf(Attribute(tensor.array, torch.dtype))
                           : (raw.dtype.lanes << 16) | (raw.dtype.code << 8) | raw.dtype.bits);
  const bool is_complex = raw.dtype.code == static_cast<uint8_t>(nb::dlpack::dtype_code::Complex);
  if (is_complex && CallMethod(tensor.array, torch.is_conj).is(Py_True)) return false;
  if (CallMethod(tensor.array, torch.is_neg).is(Py_True)) return false;
  tensor.storage = CallMethod(tensor.array, torch.untyped_storage);
  NoteWrapper(tensor.array);
  Note(raw.strides);
  NoteWrapper(tensor.storage);
  return ToInteger(CallMethod(tensor.storage, torch.nbytes)) > 0;
}

bool TensorReader::ReadSpec(nb::handle distributed) {
  const Torch& torch = *torch_;
  const nb::object spec = Attribute(distributed, torch.spec);
  nb::object mesh = Attribute(spec, torch.mesh);
  signature_.push_back(AddressOf(mesh));
  const auto is_mesh = [&](const nb::object& each) { return each.is(mesh); };
  // A state that has a mesh for each tensor must not make this search long.
  const auto recent = meshes_.end() - std::min<ptrdiff_t>(std::ssize(meshes_), 8);
  if (std::none_of(recent, meshes_.end(), is_mesh)) meshes_.push_back(std::move(mesh));

  const nb::object meta = Attribute(spec, torch.tensor_meta);
  const nb::object shape = Attribute(meta, torch.shape);
  const nb::object placements = Attribute(spec, torch.placements);
  for (const nb::handle each : {distributed, nb::handle(spec), nb::handle(meta), nb::handle(shape),
                                nb::handle(placements)}) {
    Note(each.ptr());
  }
  if (!nb::isinstance<nb::tuple>(shape) || !nb::isinstance<nb::tuple>(placements)) return false;
  const auto extents = nb::borrow<nb::tuple>(shape);
  signature_.push_back(static_cast<int64_t>(extents.size()));
  for (const nb::handle extent : extents) signature_.push_back(ToInteger(extent));
  for (const nb::handle placement : nb::borrow<nb::tuple>(placements)) {
    const Kind kind = KindOf(placement);
    if (kind < Kind::kReplicate) return false;
    signature_.push_back(static_cast<int64_t>(kind));
    if (kind == Kind::kReplicate) continue;
    signature_.push_back(ToInteger(Attribute(placement, torch.dim)));
    NoteWrapper(placement);
    if (kind == Kind::kStridedShard) {
      signature_.push_back(ToInteger(Attribute(placement, torch.split_factor)));
      signature_.push_back(nb::getattr(spec, torch.strided_order, Py_True).is(Py_False) ? 0 : 1);
    }
  }
  return true;
}

std::unique_ptr<TensorForm> TensorReader::MakeForm(nb::handle value) {
  const nb::object given = torch_->package.attr("form_of")(value);
  if (given.is_none()) return nullptr;
  auto form = std::make_unique<TensorForm>();
  form->dtype = ParseDType(nb::cast<std::string>(given.attr("dtype"))).value();
  form->shape = nb::cast<Dims>(given.attr("shape"));
  form->local_shape = nb::cast<Dims>(given.attr("local_shape"));
  form->strides = nb::cast<Dims>(given.attr("strides"));
  form->size_bytes = ByteCount(form->dtype, ElementCount(form->local_shape));
  form->is_on_gpu = nb::cast<bool>(given.attr("is_on_gpu"));
  form->in_python = given;
  for (const nb::handle part : nb::tuple(given.attr("parts"))) {
    const Box local{nb::cast<Dims>(part[0]), nb::cast<Dims>(part[2])};
    if (!FitsIn(local, form->local_shape)) return nullptr;
    const int64_t start = Distance(Dims(local.offset.size(), 0), local.offset, form->strides);
    form->parts.push_back({{nb::cast<Dims>(part[1]), local.shape}, ByteCount(form->dtype, start)});
  }
  form->number = form_count_++;
  return form;
}

nb::object TensorReader::ArrayOf(nb::handle value) {
  const Kind kind = KindOf(value);
  if (kind != Kind::kDistributed) return kind == Kind::kPlain ? nb::borrow(value) : nb::object();
  nb::object array = Attribute(value, torch_->local_tensor);
  return KindOf(array) == Kind::kPlain ? std::move(array) : nb::object();
}

std::optional<LocalTensor> TensorReader::Read(nb::handle value) {
  const Kind kind = KindOf(value);
  if (kind != Kind::kPlain && kind != Kind::kDistributed) return std::nullopt;
  LocalTensor tensor;
  signature_.clear();
  try {
    tensor.array =
        kind == Kind::kPlain ? nb::borrow(value) : Attribute(value, torch_->local_tensor);
    if (KindOf(tensor.array) != Kind::kPlain || !ReadArray(tensor)) return std::nullopt;
    if (kind == Kind::kDistributed && !ReadSpec(value)) return std::nullopt;
  } catch (const nb::python_error& error) {
    // torch raises for a tensor that DLPack cannot describe, such as a sparse one.
    const auto matches = [&](PyObject* type) { return error.matches(type); };
    if (std::ranges::none_of(std::array{PyExc_RuntimeError, PyExc_BufferError, PyExc_ValueError,
                                        PyExc_TypeError, PyExc_AttributeError},
                             matches)) {
      throw;
    }
    return std::nullopt;
  }
  auto found = forms_.find(signature_);
  if (found == forms_.end()) found = forms_.emplace(signature_, MakeForm(value)).first;
  tensor.form = found->second.get();
  if (tensor.form == nullptr) return std::nullopt;
  return tensor;
}

}  // namespace shardkeep::python
