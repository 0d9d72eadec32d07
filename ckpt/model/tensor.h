#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "ckpt/model/box.h"
#include "ckpt/model/dtype.h"

namespace shardkeep {

struct Cut;

// Free-form notes, such as the name and block shape of an FP8 tensor's scale.
using Attributes = std::map<std::string, std::string>;

// A logical tensor, whatever holds it.
struct TensorInfo {
  std::string name;
  DType dtype = DType::kF32;
  Dims shape;
  Attributes attributes;

  // If set, this is a second name for that tensor, which is itself no alias.
  std::optional<std::string> alias_of;

  // The CRC-64/XZ of the row-major bytes, where the format stores one.
  std::optional<uint64_t> digest;

  // How it is stored. Null if in one piece, or if it is derived from other tensors.
  std::shared_ptr<const Cut> cut;

  // A hint. Tensors of a Source that share a number other than 0 are made from the same stored
  // elements, as a weight can be from its master copy, so that one read can serve them all.
  int64_t read_group = 0;

  int64_t size_bytes() const { return ByteCount(dtype, ElementCount(shape)); }
};

// A box of a tensor and the memory that holds it. The memory is borrowed.
struct Piece {
  Box box;
  void* data = nullptr;  // The box's first element.
  Dims strides;          // In elements; they may be negative, or zero when only read.
};

// A piece whose memory is row-major with no gaps.
Piece DensePiece(Box box, void* data);

// The part `box` of `piece`, over the same memory.
Piece SubPiece(const Piece& piece, DType dtype, const Box& box);

// These throw Error (kInvalidArgument), naming the tensor.
// A name is any UTF-8 within the limit.
void CheckName(std::string_view name);
// The name, the limits on the shape, and that the tensor has whole bytes.
void CheckTensor(const TensorInfo& tensor);
// That the box lies inside the tensor and, for a packed dtype, on byte boundaries.
void CheckBox(const TensorInfo& tensor, const Box& box);
// The box, and that its memory is described.
void CheckPiece(const TensorInfo& tensor, const Piece& piece);

// "F32 [768, 2304]"
std::string FormatType(const TensorInfo& tensor);

struct PrefixChange {
  std::string from;
  std::string to;
};

}  // namespace shardkeep
