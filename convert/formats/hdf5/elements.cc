#include "convert/formats/hdf5/elements.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/formats/hdf5/library.h"
#include "convert/formats/hdf5/survey.h"

namespace shardkeep {
namespace {

constexpr int64_t kMaxValueItems = int64_t{1} << 20;
constexpr int64_t kMaxValueBytes = 64 * kMiB;

std::string MemberName(hid_t type, unsigned member) {
  char* name = H5Tget_member_name(type, member);
  CheckHdf5(name == nullptr ? -1 : 0);
  std::string copy = name != nullptr ? name : "";
  H5free_memory(name);
  return copy;
}

bool UsesAllBits(hid_t type) {
  return H5Tget_precision(type) == 8 * H5Tget_size(type) && H5Tget_offset(type) == 0;
}

std::optional<DType> IntegerOf(hid_t type, bool is_signed) {
  if (!UsesAllBits(type)) return std::nullopt;
  return ParseDType(fmt::format("{}{}", is_signed ? 'I' : 'U', H5Tget_precision(type)));
}

Hdf5Id MakeHalfFloat(size_t exponent_bits) {
  const size_t mantissa_bits = 15 - exponent_bits;
  Hdf5Id type(H5Tcopy(H5T_IEEE_F32LE));
  CheckHdf5(H5Tset_fields(type, 15, mantissa_bits, exponent_bits, 0, mantissa_bits));
  CheckHdf5(H5Tset_precision(type, 16));
  CheckHdf5(H5Tset_size(type, 2));
  CheckHdf5(H5Tset_ebias(type, (size_t{1} << (exponent_bits - 1)) - 1));
  return type;
}

std::optional<DType> FloatOf(hid_t type) {
  const Hdf5Id little(H5Tcopy(type));
  CheckHdf5(H5Tset_order(little, H5T_ORDER_LE));
  if (H5Tequal(little, H5T_IEEE_F32LE) > 0) return DType::kF32;
  if (H5Tequal(little, MakeHalfFloat(5)) > 0) return DType::kF16;
  if (H5Tequal(little, MakeHalfFloat(8)) > 0) return DType::kBF16;
  if (H5Tequal(little, H5T_IEEE_F64LE) > 0) return DType::kF64;
  return std::nullopt;
}

std::optional<Hdf5Element> NumberOf(hid_t type) {
  const H5T_class_t kind = H5Tget_class(type);
  if (kind != H5T_INTEGER && kind != H5T_BITFIELD && kind != H5T_FLOAT) return std::nullopt;
  const H5T_order_t order = H5Tget_order(type);
  if (order != H5T_ORDER_LE && order != H5T_ORDER_BE) return std::nullopt;
  const std::optional<DType> dtype =
      kind == H5T_FLOAT ? FloatOf(type)
                        : IntegerOf(type, kind == H5T_INTEGER && H5Tget_sign(type) == H5T_SGN_2);
  if (!dtype) return std::nullopt;
  return Hdf5Element{*dtype, order == H5T_ORDER_BE && H5Tget_size(type) > 1};
}

// As in h5py, an enumeration of FALSE and TRUE is a bool, and any other is read as its integers.
std::optional<Hdf5Element> EnumerationOf(hid_t type) {
  const auto has = [&](const char* name, int8_t expected) {
    int8_t value = 0;
    return H5Tenum_valueof(type, name, &value) >= 0 && value == expected;
  };
  if (H5Tget_size(type) == 1 && H5Tget_nmembers(type) == 2 && has("FALSE", 0) && has("TRUE", 1))
    return Hdf5Element{DType::kBool};
  return NumberOf(Hdf5Id(H5Tget_super(type)));
}

std::optional<Hdf5Element> ComplexOf(hid_t type) {
  if (H5Tget_size(type) != 8 || H5Tget_nmembers(type) != 2) return std::nullopt;
  const std::string names = MemberName(type, 0) + '/' + MemberName(type, 1);
  const Hdf5Id real(H5Tget_member_type(type, 0));
  const std::optional<Hdf5Element> part = NumberOf(real);
  if ((names != "r/i" && names != "real/imag") || !part || part->dtype != DType::kF32 ||
      H5Tequal(real, Hdf5Id(H5Tget_member_type(type, 1))) <= 0 ||
      H5Tget_member_offset(type, 0) != 0 || H5Tget_member_offset(type, 1) != 4) {
    return std::nullopt;
  }
  return Hdf5Element{DType::kC64, part->big_endian};
}

Value TextValue(std::string text) {
  return IsUtf8(text) ? Value(std::move(text)) : Value::Bytes(std::move(text));
}

template <typename T>
std::vector<T> ReadAll(hid_t type, int64_t count, const ElementReader& read) {
  std::vector<T> elements(count);
  if (count > 0) CheckHdf5(read(type, static_cast<void*>(elements.data())));
  return elements;
}

template <typename T, typename As = T>
Value::Items ReadNumbers(hid_t type, int64_t count, const ElementReader& read) {
  Value::Items items;
  for (const T number : ReadAll<T>(type, count, read)) items.emplace_back(static_cast<As>(number));
  return items;
}

Value::Items ReadVariableStrings(hid_t type, int64_t count, const ElementReader& read) {
  Value::Items items;
  for (char* text : ReadAll<char*>(type, count, read)) {
    items.push_back(TextValue(text == nullptr ? "" : text));
    H5free_memory(text);
  }
  return items;
}

// Reads strings of a fixed length, or opaque elements.
Value::Items ReadBlocks(hid_t type, int64_t count, const ElementReader& read) {
  const size_t size = H5Tget_size(type);
  const std::vector<char> all = ReadAll<char>(type, count * static_cast<int64_t>(size), read);
  Value::Items items;
  for (int64_t i = 0; i < count; ++i) {
    std::string block(all.data() + i * size, size);
    if (H5Tget_class(type) == H5T_OPAQUE) {
      items.push_back(Value::Bytes(std::move(block)));
      continue;
    }
    const H5T_str_t padding = H5Tget_strpad(type);
    if (padding == H5T_STR_NULLTERM) block.resize(std::min(size, block.find('\0')));
    block.resize(block.find_last_not_of(padding == H5T_STR_SPACEPAD ? ' ' : '\0') + 1);
    items.push_back(TextValue(std::move(block)));
  }
  return items;
}

std::optional<Value::Items> ReadItems(hid_t type, int64_t count, const ElementReader& read) {
  const H5T_class_t kind = H5Tget_class(type);
  if (kind == H5T_STRING && H5Tis_variable_str(type) > 0)
    return ReadVariableStrings(type, count, read);
  if (kind == H5T_STRING || kind == H5T_OPAQUE) return ReadBlocks(type, count, read);
  const std::optional<Hdf5Element> element = ElementOf(type);
  if (!element || element->dtype == DType::kC64 || kind == H5T_BITFIELD) return std::nullopt;
  if (element->dtype == DType::kBool) return ReadNumbers<uint8_t, bool>(type, count, read);
  if (IsFloat(element->dtype)) return ReadNumbers<double>(H5T_NATIVE_DOUBLE, count, read);
  if (element->dtype == DType::kU64) return ReadNumbers<uint64_t>(H5T_NATIVE_UINT64, count, read);
  return ReadNumbers<int64_t>(H5T_NATIVE_INT64, count, read);
}

Value Nested(std::span<const int64_t> shape, Value::Items::const_iterator& next) {
  if (shape.empty()) return *next++;
  Value::Items items;
  for (int64_t i = 0; i < shape[0]; ++i) items.push_back(Nested(shape.subspan(1), next));
  return Value::List(std::move(items));
}

}  // namespace

std::optional<Hdf5Element> ElementOf(hid_t type) {
  const H5T_class_t kind = H5Tget_class(type);
  if (kind == H5T_ENUM) return EnumerationOf(type);
  return kind == H5T_COMPOUND ? ComplexOf(type) : NumberOf(type);
}

std::string DescribeType(hid_t type) {
  switch (H5Tget_class(type)) {
    case H5T_INTEGER:
      return fmt::format("an integer of {} bits", H5Tget_precision(type));
    case H5T_FLOAT:
      return fmt::format("a float of {} bits", H5Tget_precision(type));
    case H5T_COMPOUND:
      return fmt::format("a record or a complex number of {} bytes", H5Tget_size(type));
    case H5T_OPAQUE:
      return "opaque";
    case H5T_REFERENCE:
      return "a reference";
    case H5T_VLEN:
    case H5T_ARRAY:
      return "an array";
    default:
      return "unusual";
  }
}

Dims ShapeOf(hid_t space, const std::string& path) {
  const int rank = H5Sget_simple_extent_ndims(space);
  CheckHdf5(rank);
  std::vector<hsize_t> extents(rank);
  std::vector<hsize_t> limits(rank);
  CheckHdf5(H5Sget_simple_extent_dims(space, extents.data(), limits.data()));
  Dims shape(extents.begin(), extents.end());
  CheckHdf5Shape(path, shape);
  if (!std::ranges::equal(extents, limits, std::less_equal()))
    Fail(ErrorKind::kCorrupt, "{} is larger than its own largest shape", Quoted(path));
  return shape;
}

std::optional<Value> ReadValue(hid_t type, hid_t space, const std::string& path,
                               const ElementReader& read) {
  if (H5Sget_simple_extent_type(space) == H5S_NULL) return Value();
  const Dims shape = ShapeOf(space, path);
  int64_t lists = 1;  // Even an empty array can take many nested lists.
  for (const int64_t extent : shape) lists *= std::max<int64_t>(extent, 1);
  if (lists > kMaxValueItems || std::cmp_greater(H5Tget_size(type), kMaxValueBytes / lists))
    return std::nullopt;
  const std::optional<Value::Items> items = ReadItems(type, ElementCount(shape), read);
  if (!items) return std::nullopt;
  auto next = items->begin();
  return Nested(shape, next);
}

}  // namespace shardkeep
