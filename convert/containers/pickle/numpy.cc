#include "convert/containers/pickle/numpy.h"

#include <algorithm>
#include <array>
#include <utility>

#include "ckpt/memory/numeric.h"
#include "ckpt/memory/run_map.h"
#include "ckpt/model/limits.h"
#include "convert/containers/pickle/python.h"
#include "convert/containers/pickle/unpickle.h"
#include "convert/containers/stored/elements.h"

namespace shardkeep {
namespace {

using enum PyNode::Kind;

std::optional<DType> NumpyDType(PyNode node) {
  constexpr auto kCodes = std::to_array<std::pair<std::string_view, DType>>({{"b1", DType::kBool},
                                                                             {"u1", DType::kU8},
                                                                             {"i1", DType::kI8},
                                                                             {"u2", DType::kU16},
                                                                             {"i2", DType::kI16},
                                                                             {"u4", DType::kU32},
                                                                             {"i4", DType::kI32},
                                                                             {"u8", DType::kU64},
                                                                             {"i8", DType::kI64},
                                                                             {"f2", DType::kF16},
                                                                             {"f4", DType::kF32},
                                                                             {"f8", DType::kF64},
                                                                             {"c8", DType::kC64}});
  if (node.type_name() != "numpy.dtype") return std::nullopt;
  for (const auto& [code, dtype] : kCodes) {
    if (node.arguments()[0].text() == code) return dtype;
  }
  return std::nullopt;
}

// Returns the elements in `data` as little-endian bytes, or nothing unless there are exactly as
// many as `shape` has.
std::optional<std::string> ElementsOf(PyNode data, PyNode dtype_node, DType dtype,
                                      const Dims& shape, int64_t& copied_bytes) {
  std::optional<std::string> bytes = data.Is(kString) ? std::string(data.text()) : BytesOf(data);
  if (!bytes) return std::nullopt;
  copied_bytes += std::ssize(*bytes);
  if (!IsPlausibleShape(shape) || ByteCount(dtype, ElementCount(shape)) != std::ssize(*bytes)) {
    return std::nullopt;
  }
  if (dtype_node.state()[1].text() == ">") SwapBytes(dtype, AsMutableBytes(*bytes));
  return bytes;
}

std::optional<Value> Array(PyNode shape_node, PyNode dtype_node, bool is_column_major, PyNode data,
                           int64_t& copied_bytes) {
  const std::optional<DType> dtype = NumpyDType(dtype_node);
  // The shape must hold plain ints, or ExtentsOf would call back into NumpyValue for its items.
  for (size_t d = 0; d < std::min(shape_node.size(), kMaxDimensions); ++d) {
    if (!shape_node[d].Is(kInt)) return std::nullopt;
  }
  const std::optional<Dims> shape = shape_node.Is(kTuple) ? ExtentsOf(shape_node) : std::nullopt;
  if (!dtype || !shape) return std::nullopt;
  std::optional<std::string> bytes = ElementsOf(data, dtype_node, *dtype, *shape, copied_bytes);
  if (!bytes) return std::nullopt;
  if (is_column_major) {
    Dims strides = RowMajorStrides({shape->rbegin(), shape->rend()});
    std::ranges::reverse(strides);
    std::string rows(bytes->size(), '\0');
    CopyPiece(*dtype, {WholeBox(*shape), bytes->data(), strides},
              DensePiece(WholeBox(*shape), rows.data()));
    bytes = std::move(rows);
  }
  return InlineArray(kArrayTag, *dtype, *shape, std::move(*bytes));
}

std::optional<Value> Scalar(PyNode dtype_node, PyNode data, int64_t& copied_bytes) {
  const std::optional<DType> dtype = NumpyDType(dtype_node);
  if (!dtype || dtype == DType::kC64) return std::nullopt;
  const std::optional<std::string> bytes = ElementsOf(data, dtype_node, *dtype, {}, copied_bytes);
  if (!bytes) return std::nullopt;
  const uint64_t bits = ElementBits(*dtype, AsBytes(*bytes).data(), 0);
  if (dtype == DType::kBool) return bits != 0;
  if (dtype == DType::kU64) return bits;
  if (dtype == DType::kI64) return static_cast<int64_t>(bits);
  const auto value = static_cast<double>(ValueOfBits(*dtype, bits));
  return IsFloat(*dtype) ? Value(value) : Value(static_cast<int64_t>(value));
}

}  // namespace

std::optional<Value> NumpyValue(PyNode node, int64_t& copied_bytes) {
  const std::string_view name = node.type_name();
  // The submodule of numpy is "core" or "_core", depending on NumPy's version.
  if (!name.starts_with("numpy.")) return std::nullopt;
  const PyNode arguments = node.arguments();
  if (name.ends_with(".multiarray.scalar")) return Scalar(arguments[0], arguments[1], copied_bytes);
  if (name.ends_with(".numeric._frombuffer") && arguments.size() == 4) {
    return Array(arguments[2], arguments[1], arguments[3].text() == "F", arguments[0],
                 copied_bytes);
  }
  const PyNode state = node.state();
  if (!name.ends_with(".multiarray._reconstruct") || state.size() != 5) return std::nullopt;
  return Array(state[1], state[2], state[3].integer() != 0, state[4], copied_bytes);
}

}  // namespace shardkeep
