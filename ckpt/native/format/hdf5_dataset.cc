#include "ckpt/native/format/hdf5_dataset.h"

#include <algorithm>
#include <vector>

#include <fmt/core.h>

namespace shardkeep {
namespace {

Hdf5Id Copy(hid_t type) { return Hdf5Id(H5Tcopy(type)); }

Hdf5Id MakeHalfFloat(size_t exponent_bits) {
  const size_t mantissa_bits = 15 - exponent_bits;
  Hdf5Id type = Copy(H5T_IEEE_F32LE);
  CheckHdf5(H5Tset_fields(type, 15, mantissa_bits, exponent_bits, 0, mantissa_bits));
  CheckHdf5(H5Tset_precision(type, 16));
  CheckHdf5(H5Tset_size(type, 2));
  CheckHdf5(H5Tset_ebias(type, (size_t{1} << (exponent_bits - 1)) - 1));
  return type;
}

// MakeBool and MakeComplex return the types that h5py reads as NumPy's bool and complex64.
Hdf5Id MakeBool() {
  Hdf5Id type(H5Tenum_create(H5T_STD_I8LE));
  for (const int8_t value : {int8_t{0}, int8_t{1}}) {
    CheckHdf5(H5Tenum_insert(type, value == 0 ? "FALSE" : "TRUE", &value));
  }
  return type;
}

Hdf5Id MakeComplex() {
  Hdf5Id type(H5Tcreate(H5T_COMPOUND, 8));
  CheckHdf5(H5Tinsert(type, "r", 0, H5T_IEEE_F32LE));
  CheckHdf5(H5Tinsert(type, "i", 4, H5T_IEEE_F32LE));
  return type;
}

void WriteAttribute(hid_t object, const char* name, const Dims& values) {
  const Hdf5Id attribute(H5Acreate2(object, name, H5T_STD_I64LE, MakeSpace({std::ssize(values)}),
                                    H5P_DEFAULT, H5P_DEFAULT));
  if (!values.empty()) CheckHdf5(H5Awrite(attribute, H5T_STD_I64LE, values.data()));
}

}  // namespace

std::string DatasetName(std::string_view tensor_name) {
  if (tensor_name.empty()) return "%";
  if (tensor_name == ".") return "%2E";
  std::string name;
  for (const char c : tensor_name) {
    const auto byte = static_cast<uint8_t>(c);
    if (c == '/' || c == '%' || c == '@' || byte < 0x20 || byte == 0x7F) {
      name += fmt::format("%{:02X}", byte);
    } else {
      name += c;
    }
  }
  return name;
}

std::string PieceDatasetName(const TensorInfo& tensor, const Box& piece, bool is_only_piece) {
  std::string name = DatasetName(tensor.name);
  for (size_t d = 0; d < piece.offset.size() && !is_only_piece; ++d) {
    name += fmt::format("{}{}", d == 0 ? '@' : ',', piece.offset[d]);
  }
  return name;
}

Hdf5Id MakeType(DType dtype) {
  switch (dtype) {
    case DType::kBool:
      return MakeBool();
    case DType::kI8:
      return Copy(H5T_STD_I8LE);
    case DType::kU16:
      return Copy(H5T_STD_U16LE);
    case DType::kI16:
      return Copy(H5T_STD_I16LE);
    case DType::kU32:
      return Copy(H5T_STD_U32LE);
    case DType::kI32:
      return Copy(H5T_STD_I32LE);
    case DType::kU64:
      return Copy(H5T_STD_U64LE);
    case DType::kI64:
      return Copy(H5T_STD_I64LE);
    case DType::kF16:
      return MakeHalfFloat(5);
    case DType::kBF16:
      return MakeHalfFloat(8);
    case DType::kF32:
      return Copy(H5T_IEEE_F32LE);
    case DType::kF64:
      return Copy(H5T_IEEE_F64LE);
    case DType::kC64:
      return MakeComplex();
    default:
      return Copy(H5T_STD_U8LE);
  }
}

Box DatasetBox(const TensorInfo& tensor, const Box& box) {
  const int64_t pack = ElementsPerPack(tensor.dtype);
  if (pack == 1) return box;
  // A box on byte boundaries is contiguous within the merged dimensions.
  Box merged = box;
  int64_t row = tensor.shape.back();
  for (size_t d = tensor.shape.size() - 1; row % pack != 0; --d) {
    merged.offset[d - 1] = merged.offset[d - 1] * row + merged.offset[d];
    merged.shape[d - 1] *= merged.shape[d];
    merged.offset.pop_back();
    merged.shape.pop_back();
    row *= tensor.shape[d - 1];
  }
  merged.offset.back() = ByteCount(tensor.dtype, merged.offset.back());
  merged.shape.back() = ByteCount(tensor.dtype, merged.shape.back());
  return merged;
}

Hdf5Id MakeSpace(const Dims& shape) {
  if (shape.empty()) return Hdf5Id(H5Screate(H5S_SCALAR));
  const std::vector<hsize_t> extents(shape.begin(), shape.end());
  return Hdf5Id(H5Screate_simple(static_cast<int>(extents.size()), extents.data(), nullptr));
}

Hdf5Id ContiguousProperties() {
  Hdf5Id properties(H5Pcreate(H5P_DATASET_CREATE));
  CheckHdf5(H5Pset_layout(properties, H5D_CONTIGUOUS));
  CheckHdf5(H5Pset_alloc_time(properties, H5D_ALLOC_TIME_EARLY));
  CheckHdf5(H5Pset_fill_time(properties, H5D_FILL_TIME_NEVER));
  CheckHdf5(H5Pset_obj_track_times(properties, false));
  return properties;
}

Hdf5Id CreateDataset(hid_t file, const std::string& name, const TensorInfo& tensor, const Box& box,
                     hid_t creation_properties) {
  const Hdf5Id link(H5Pcreate(H5P_LINK_CREATE));
  CheckHdf5(H5Pset_char_encoding(link, H5T_CSET_UTF8));
  CheckHdf5(H5Pset_obj_track_times(creation_properties, false));
  Hdf5Id dataset(H5Dcreate2(file, name.c_str(), MakeType(tensor.dtype),
                            MakeSpace(DatasetBox(tensor, box).shape), link, creation_properties,
                            H5P_DEFAULT));
  WriteAttribute(dataset, "name", tensor.name);
  WriteAttribute(dataset, "dtype", DTypeName(tensor.dtype));
  WriteAttribute(dataset, "global_shape", tensor.shape);
  WriteAttribute(dataset, "offset", box.offset);
  return dataset;
}

void WriteAttribute(hid_t object, const char* name, std::string_view text) {
  const std::string padded = text.empty() ? std::string(1, '\0') : std::string(text);
  const Hdf5Id type = Copy(H5T_C_S1);
  CheckHdf5(H5Tset_size(type, padded.size()));
  CheckHdf5(H5Tset_strpad(type, H5T_STR_NULLPAD));
  CheckHdf5(H5Tset_cset(type, H5T_CSET_UTF8));
  const Hdf5Id attribute(H5Acreate2(object, name, type, MakeSpace({}), H5P_DEFAULT, H5P_DEFAULT));
  CheckHdf5(H5Awrite(attribute, type, padded.data()));
}

}  // namespace shardkeep
