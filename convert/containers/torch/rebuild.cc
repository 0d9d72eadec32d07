#include "convert/containers/torch/rebuild.h"

#include <algorithm>
#include <array>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/model/limits.h"
#include "convert/containers/pickle/pickle_writer.h"
#include "convert/containers/pickle/unpickle.h"
#include "convert/containers/stored/elements.h"
#include "convert/containers/stored/record.h"

namespace shardkeep {
namespace {

using enum PyNode::Kind;

struct StorageType {
  std::string_view name;
  std::optional<DType> dtype;
  int64_t element_bytes;
};

constexpr std::string_view kUntypedStorage = "torch.storage.UntypedStorage";

constexpr auto kStorageTypes = std::to_array<StorageType>({
    {"DoubleStorage", DType::kF64, 8},
    {"FloatStorage", DType::kF32, 4},
    {"HalfStorage", DType::kF16, 2},
    {"BFloat16Storage", DType::kBF16, 2},
    {"LongStorage", DType::kI64, 8},
    {"IntStorage", DType::kI32, 4},
    {"ShortStorage", DType::kI16, 2},
    {"CharStorage", DType::kI8, 1},
    {"ByteStorage", DType::kU8, 1},
    {"BoolStorage", DType::kBool, 1},
    {"ComplexFloatStorage", DType::kC64, 8},
    {"UntypedStorage", DType::kU8, 1},
    {"ComplexDoubleStorage", {}, 16},
    {"QInt8Storage", {}, 1},
    {"QUInt8Storage", {}, 1},
    {"QInt32Storage", {}, 4},
    {"QUInt4x2Storage", {}, 1},
    {"QUInt2x4Storage", {}, 1},
});

// Only the last part of `name` is compared, since old files name a GPU's storages torch.cuda.*.
StorageType FindStorageType(std::string_view name) {
  const auto* found =
      std::ranges::find(kStorageTypes, name.substr(name.rfind('.') + 1), &StorageType::name);
  return found != kStorageTypes.end() ? *found : StorageType{name, {}, 0};
}

[[noreturn]] void FailMalformed(const std::string& path, std::string_view what) {
  Fail(ErrorKind::kCorrupt, "{}: its pickle is damaged: {}. Copy the file again.", path, what);
}

RebuiltTensor Unreadable(std::string problem) { return {{.problem = std::move(problem)}}; }

// Changes `array` from counting PyTorch's pairs of 4-bit floats to counting single values. Returns
// false if the pairs are not adjacent along its last dimension.
bool UnpackF4(StoredArray& array) {
  if (array.shape.empty() || (array.strides.back() != 1 && array.shape.back() > 1)) return false;
  array.offset *= 2;
  for (int64_t& stride : array.strides) stride *= 2;
  array.strides.back() = 1;
  array.shape.back() *= 2;
  return true;
}

RebuiltTensor ParseView(PyNode arguments, bool names_dtype, const std::string& path) {
  const std::optional<StorageId> storage = ParseStorageId(arguments[0], path);
  if (!storage) return Unreadable("its storage is kept somewhere else");
  const std::optional<Dims> shape = ExtentsOf(arguments[2]);
  const std::optional<Dims> strides = ExtentsOf(arguments[3]);
  if (arguments[2].size() > kMaxDimensions) return Unreadable("it has more than 32 dimensions");
  const int64_t offset = arguments[1].Is(kInt) ? arguments[1].integer() : -1;
  if (!shape || !strides || shape->size() != strides->size() || !IsPlausibleShape(*shape) ||
      offset < 0 || offset > kMaxElements ||
      std::ranges::any_of(*strides, [](int64_t stride) { return stride > kMaxElements; })) {
    FailMalformed(path, "a tensor has no valid offset, shape and strides");
  }
  const std::string_view type = names_dtype ? arguments[6].text() : storage->type;
  const std::optional<DType> dtype =
      names_dtype ? ParseTorchDType(type) : FindStorageType(type).dtype;
  if (!dtype) return Unreadable(fmt::format("Shardkeep has no dtype for {}", Printable(type)));
  const PyNode flags = arguments[names_dtype ? 7 : 6];
  StoredArray array{.dtype = *dtype,
                    .offset = offset,
                    .shape = *shape,
                    .strides = *strides,
                    .conjugate = flags.Field("conj").integer() != 0,
                    .negate = flags.Field("neg").integer() != 0};
  if (array.negate && !CanNegate(*dtype))
    return Unreadable("it has a neg bit that its dtype cannot have");
  if (dtype == DType::kF4 && !UnpackF4(array))
    return Unreadable("its 4-bit values do not lie in rows");
  // In the oldest files a storage may be a view of another, and its id then gives the view's start.
  if (arguments[0][0][5].IsSequence())
    array.offset += std::clamp<int64_t>(arguments[0][0][5][1].integer(), 0, kMaxElements);
  return {{std::move(array)}, storage};
}

std::optional<RebuiltTensor> ParseCall(std::string_view function, PyNode arguments,
                                       const std::string& path, int depth) {
  constexpr std::string_view kPrefix = "torch._utils._rebuild_";
  constexpr int kMostWrappers = 8;
  if (depth > kMostWrappers) FailMalformed(path, "a tensor wraps itself");
  if (function.starts_with("torch._tensor._rebuild_from_type")) {
    return ParseCall(arguments[0].text(), arguments[2], path, depth + 1);
  }
  if (!function.starts_with(kPrefix)) return std::nullopt;
  const std::string_view kind = function.substr(kPrefix.size());
  if (kind == "parameter" || kind == "parameter_with_state") {
    return ParseCall(arguments[0].type_name(), arguments[0].arguments(), path, depth + 1);
  }
  if (kind == "tensor" || kind == "tensor_v2" || kind == "tensor_v3")
    return ParseView(arguments, kind == "tensor_v3", path);
  if (kind == "device_tensor_from_cpu_tensor")
    return ParseCall(arguments[0].type_name(), arguments[0].arguments(), path, depth + 1);
  if (kind == "wrapper_subclass") {
    return Unreadable(
        fmt::format("it is a {}, which wraps other tensors; save the full tensor instead",
                    Printable(arguments[0].text())));
  }
  if (kind.starts_with("sparse")) return Unreadable("it is sparse");
  if (kind == "qtensor") return Unreadable("it is quantized");
  if (kind == "nested_tensor") return Unreadable("it is a nested tensor");
  if (kind.starts_with("meta")) return Unreadable("it is on the meta device, and has no values");
  return Unreadable(fmt::format("it is made by {}, which Shardkeep does not know", function));
}

// PyTorch 0.4.0 pickled a Parameter as a call of its class. Earlier versions made an instance, and
// gave it a state that starts with the tensor. Returns nothing for any other node.
std::optional<PyNode> OldParameterData(PyNode node) {
  const std::string_view type = node.type_name();
  const bool is_parameter = type == "torch.nn.parameter.Parameter" ||
                            type == "torch.nn.Parameter" ||
                            type == "torch.autograd.variable.Variable";
  if (!is_parameter) return std::nullopt;
  return node.state()[0].IsObject() ? node.state()[0] : node.arguments()[0];
}

}  // namespace

std::optional<StorageId> ParseStorageId(PyNode node, const std::string& path) {
  const PyNode id = node[0];
  if (!node.Is(kPersistentId) || id[0].text() != "storage") return std::nullopt;
  const int64_t count = id[4].Is(kInt) ? id[4].integer() : -1;
  if (!id[2].Is(kString) || !id[1].Is(kGlobal) || id[2].text().size() > kMaxNameBytes ||
      count < 0 || count > kMaxElements) {
    FailMalformed(path, "a storage has no valid type, key and size");
  }
  return StorageId{std::string(id[2].text()), std::string(id[1].text()),
                   FindStorageType(id[1].text()).element_bytes, count};
}

std::optional<RebuiltTensor> ParseTensor(PyNode node, const std::string& path) {
  const std::optional<StorageId> storage = ParseStorageId(node, path);
  if (!storage) {
    if (node.type_name().ends_with(".ShardedTensor") ||
        node.arguments()[1].text().ends_with(".ShardedTensor")) {
      return Unreadable("it is one rank's part of a ShardedTensor; save the full tensor instead");
    }
    const PyNode tensor = OldParameterData(node).value_or(node);
    // Before there was _rebuild_tensor, a tensor was pickled as a list of numbers.
    if (tensor.type_name().starts_with("torch.") && tensor.type_name().ends_with("Tensor") &&
        tensor.arguments()[0].Is(kList))
      return Unreadable("it is pickled as a list; load it with PyTorch and save it again");
    return ParseCall(tensor.type_name(), tensor.arguments(), path, 0);
  }
  const std::optional<DType> dtype = FindStorageType(storage->type).dtype;
  if (!dtype) return Unreadable("Shardkeep has no dtype for " + storage->type);
  return RebuiltTensor{{{.dtype = *dtype, .shape = {storage->count}, .strides = {1}}}, storage};
}

void AttachStorage(RebuiltTensor& rebuilt, std::shared_ptr<Record> record, bool big_endian) {
  StoredArray& array = rebuilt.tensor.array;
  array.big_endian = big_endian;
  array.record = std::move(record);
  if (ElementCount(array.shape) == 0) return;
  int64_t room =
      std::min(array.record->size_bytes, kMaxElements) * 8 / BitsPerElement(array.dtype) -
      array.offset - 1;
  for (size_t d = 0; d < array.shape.size() && room >= 0; ++d) {
    const int64_t steps = array.shape[d] - 1;
    room = steps > 0 && array.strides[d] > room / steps ? -1 : room - steps * array.strides[d];
  }
  if (room >= 0) return;
  Fail(ErrorKind::kCorrupt,
       "{}: a tensor of shape {} reaches past the end of its storage {}, which has {}. Copy the "
       "file "
       "again; if it was saved like this, its memory had been freed.",
       array.record->path(), FormatShape(array.shape), Quoted(rebuilt.storage->key),
       FormatBytes(array.record->size_bytes));
}

Dims TorchDims(DType dtype, Dims dims) {
  if (dtype == DType::kF4 && !dims.empty()) dims.back() /= 2;
  return dims;
}

Dims FromTorchDims(DType dtype, Dims dims) {
  if (dtype == DType::kF4 && !dims.empty()) dims.back() = std::min(dims.back(), kMaxElements) * 2;
  return dims;
}

Value RebuildCall(const TensorInfo& tensor, const std::string& key) {
  const std::optional<std::string_view> dtype = TorchDTypeName(tensor.dtype);
  const Dims shape = TorchDims(tensor.dtype, tensor.shape);
  if (!dtype || FromTorchDims(tensor.dtype, shape) != tensor.shape) {
    Fail(ErrorKind::kUnsupported, {{"To leave it out", {Set(Option::kExclude)}}},
         "tensor {} is {}, which PyTorch cannot hold.", Quoted(tensor.name), FormatType(tensor));
  }
  const auto* typed = std::ranges::find(kStorageTypes, tensor.dtype, &StorageType::dtype);
  const bool is_typed = typed != kStorageTypes.end();
  const Value id = Value::Tuple(
      {"storage",
       Global(is_typed ? fmt::format("torch.{}", typed->name) : std::string(kUntypedStorage)), key,
       "cpu", is_typed ? ElementCount(shape) : tensor.size_bytes()});
  // PyTorch gives an empty dimension the strides that it would have with one element.
  Dims extents = shape;
  std::ranges::replace(extents, 0, 1);
  const Dims strides = RowMajorStrides(extents);
  Value::Items arguments = {Value::Tagged(std::string(kPersistentIdTag), id),
                            0,
                            Value::Tuple({shape.begin(), shape.end()}),
                            Value::Tuple({strides.begin(), strides.end()}),
                            false,
                            Call("collections.OrderedDict", {})};
  if (!is_typed) arguments.push_back(Global(std::string(*dtype)));
  return Call(is_typed ? "torch._utils._rebuild_tensor_v2" : "torch._utils._rebuild_tensor_v3",
              std::move(arguments));
}

}  // namespace shardkeep
