#include "ckpt/native/format/hdf5_dataset.h"

#include <fmt/core.h>

namespace shardkeep {

std::string DatasetName(std::string_view tensor_name) {
  if (tensor_name.empty()) return "%";
  if (tensor_name == ".") return "%2E";
  std::string name;
  name.reserve(tensor_name.size());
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

std::string PieceDatasetName(std::string_view tensor_name, const Box& piece, bool is_only_piece) {
  std::string name = DatasetName(tensor_name);
  for (size_t d = 0; d < piece.offset.size() && !is_only_piece; ++d) {
    name += fmt::format("{}{}", d == 0 ? '@' : ',', piece.offset[d]);
  }
  return name;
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

}  // namespace shardkeep
