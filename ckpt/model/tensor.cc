#include "ckpt/model/tensor.h"

#include <algorithm>
#include <cstddef>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/model/limits.h"

namespace shardkeep {
namespace {

// Returns whether each stretch of elements that is contiguous under `strides` starts and ends a
// whole number of packs from the first.
bool RunsAreWholePacks(const Dims& shape, const Dims& strides, int64_t pack) {
  int64_t run = 1;
  size_t d = shape.size();
  for (; d > 0 && (shape[d - 1] == 1 || strides[d - 1] == run); --d) run *= shape[d - 1];
  for (; d > 0; --d) {
    if (shape[d - 1] > 1 && strides[d - 1] % pack != 0) return false;
  }
  return run % pack == 0;
}

}  // namespace

Piece DensePiece(Box box, void* data) {
  Dims strides = RowMajorStrides(box.shape);
  return {std::move(box), data, std::move(strides)};
}

Piece SubPiece(const Piece& piece, DType dtype, const Box& box) {
  const int64_t skipped = ByteCount(dtype, Distance(piece.box.offset, box.offset, piece.strides));
  return {box, static_cast<std::byte*>(piece.data) + skipped, piece.strides};
}

void CheckName(std::string_view name) {
  if (name.size() > kMaxNameBytes) {
    Fail(ErrorKind::kInvalidArgument, "the name that starts {} has {} bytes; the limit is {}.",
         Quoted(name.substr(0, 60)), name.size(), kMaxNameBytes);
  }
  if (!IsUtf8(name)) Fail(ErrorKind::kInvalidArgument, "the name {} is not UTF-8.", Quoted(name));
}

void CheckTensor(const TensorInfo& tensor) {
  CheckName(tensor.name);
  if (tensor.shape.size() > kMaxDimensions) {
    Fail(ErrorKind::kInvalidArgument, "tensor {} has {} dimensions; the limit is {}.",
         Quoted(tensor.name), tensor.shape.size(), kMaxDimensions);
  }
  int64_t room = kMaxElements;
  for (const int64_t extent : tensor.shape) {
    if (extent < 0 || extent > room) {
      Fail(ErrorKind::kInvalidArgument,
           "tensor {} has the shape {}, which is negative or over 2^56 elements.",
           Quoted(tensor.name), FormatShape(tensor.shape));
    }
    room /= std::max<int64_t>(extent, 1);
  }
  if (ElementCount(tensor.shape) % ElementsPerPack(tensor.dtype) != 0) {
    Fail(ErrorKind::kInvalidArgument, "tensor {} is {}, which is not a whole number of bytes.",
         Quoted(tensor.name), FormatType(tensor));
  }
}

void CheckBox(const TensorInfo& tensor, const Box& box) {
  if (!FitsIn(box, tensor.shape)) {
    Fail(ErrorKind::kInvalidArgument,
         "tensor {} has the shape {}, which does not hold a piece of shape {} at offset {}.",
         Quoted(tensor.name), FormatShape(tensor.shape), FormatShape(box.shape),
         FormatShape(box.offset));
  }
  const int64_t pack = ElementsPerPack(tensor.dtype);
  if (pack == 1 || ElementCount(box.shape) == 0) return;
  if (FlatIndex(WholeBox(tensor.shape), box.offset) % pack != 0 ||
      !RunsAreWholePacks(box.shape, RowMajorStrides(tensor.shape), pack)) {
    Fail(ErrorKind::kInvalidArgument,
         "tensor {} is {}, and the piece {} splits a byte. Cut it at multiples of {} values.",
         Quoted(tensor.name), FormatType(tensor), FormatBox(box), pack);
  }
}

void CheckPiece(const TensorInfo& tensor, const Piece& piece) {
  CheckBox(tensor, piece.box);
  if (ElementCount(piece.box.shape) == 0) return;
  if (piece.data == nullptr || piece.strides.size() != tensor.shape.size()) {
    Fail(ErrorKind::kInvalidArgument,
         "tensor {}: the piece {} needs a data pointer and one stride per dimension.",
         Quoted(tensor.name), FormatBox(piece.box));
  }
  if (!RunsAreWholePacks(piece.box.shape, piece.strides, ElementsPerPack(tensor.dtype))) {
    Fail(ErrorKind::kInvalidArgument, "tensor {} is {}, and the strides {} split a byte.",
         Quoted(tensor.name), FormatType(tensor), FormatShape(piece.strides));
  }
}

std::string FormatType(const TensorInfo& tensor) {
  return fmt::format("{} {}", DTypeName(tensor.dtype), FormatShape(tensor.shape));
}

}  // namespace shardkeep
