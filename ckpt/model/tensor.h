// Describes a whole tensor, and a piece of one in memory.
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

// Free-form strings by key, such as the name and block shape of an FP8 tensor's scale.
using Attributes = std::map<std::string, std::string>;

// Describes a whole tensor, regardless of which ranks or files hold its parts.
struct TensorInfo {
  std::string name;
  DType dtype = DType::kF32;
  Dims shape;
  Attributes attributes;

  // If this is set, the tensor is a second name for the tensor that it names, which is not an alias
  // itself.
  std::optional<std::string> alias_of;

  // The CRC-64/XZ of the row-major bytes, where the format stores one.
  std::optional<uint64_t> digest;

  // How the tensor is divided for storage. It is null if the tensor is stored in one piece, or is
  // derived from other tensors.
  std::shared_ptr<const Cut> cut;

  // A hint for readers. Tensors of a Source that share a number other than 0 are made from the same
  // stored elements, as a weight can be from its master weights, so that one read can serve them
  // all.
  int64_t read_group = 0;

  int64_t size_bytes() const { return ByteCount(dtype, ElementCount(shape)); }
};

// A box of a tensor and the memory that holds it. The memory is borrowed.
struct Piece {
  Box box;
  void* data = nullptr;  // The address of the box's first element.
  // The strides in elements. They may be negative, or zero if the memory is only read.
  Dims strides;
};

// Returns a piece whose memory at `data` is row-major with no gaps.
Piece DensePiece(Box box, void* data);

// Returns the part `box` of `piece`, over the same memory.
Piece SubPiece(const Piece& piece, DType dtype, const Box& box);

// Throws Error (kInvalidArgument) unless `name` is UTF-8 of at most 16,000 bytes.
void CheckName(std::string_view name);
// Throws Error (kInvalidArgument) unless `tensor` has a valid name, a shape within the limits, and
// a whole number of bytes.
void CheckTensor(const TensorInfo& tensor);
// Throws Error (kInvalidArgument) unless `box` lies inside `tensor` and, for a dtype narrower than
// a byte, on byte boundaries.
void CheckBox(const TensorInfo& tensor, const Box& box);
// Throws Error (kInvalidArgument) unless the box of `piece` passes CheckBox, and the piece has a
// data pointer and strides that fit it.
void CheckPiece(const TensorInfo& tensor, const Piece& piece);

// Returns the dtype and the shape of `tensor`, such as "F32 [768, 2304]".
std::string FormatType(const TensorInfo& tensor);

// Renames each name that starts with `from`, so that it starts with `to`.
struct PrefixChange {
  std::string from;
  std::string to;
};

}  // namespace shardkeep
