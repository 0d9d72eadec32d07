#include "ckpt/device/device_piece.h"

#include "ckpt/device/device_memory.h"
#include "ckpt/memory/run_map.h"

namespace shardkeep {
namespace {

ByteLayout ByteLayoutOf(DType dtype, const Dims& shape, const Dims& strides) {
  const RunMap map(dtype, shape, strides, RowMajorStrides(shape));
  ByteLayout layout{map.run_bytes()};
  for (const RunMap::Loop& loop : map.loops())
    layout.loops.push_back({loop.count, loop.from_stride});
  return layout;
}

}  // namespace

DeviceCopy DeviceCopyOf(DType dtype, const Piece& piece, Range positions, std::byte* host) {
  return {static_cast<std::byte*>(piece.data), ByteLayoutOf(dtype, piece.box.shape, piece.strides),
          positions, host};
}

DeviceDigest DeviceDigestOf(const TensorInfo& tensor, const Piece& piece) {
  const Box& box = piece.box;
  const int64_t start = ByteCount(tensor.dtype, FlatIndex(WholeBox(tensor.shape), box.offset));
  return {.data = static_cast<const std::byte*>(piece.data),
          .layout = ByteLayoutOf(tensor.dtype, box.shape, piece.strides),
          .size_bytes = ByteCount(tensor.dtype, ElementCount(box.shape)),
          .in_tensor = ByteLayoutOf(tensor.dtype, box.shape, RowMajorStrides(tensor.shape)),
          .bytes_to_end = tensor.size_bytes() - start};
}

}  // namespace shardkeep
