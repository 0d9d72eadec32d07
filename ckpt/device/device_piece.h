// Pieces in the terms of DeviceMemory.
#pragma once

#include "ckpt/device/device_memory.h"
#include "ckpt/model/tensor.h"

namespace shardkeep {

// Between the bytes at `positions` of a piece in device memory, and `host`.
DeviceCopy DeviceCopyOf(DType dtype, const Piece& piece, Range positions, std::byte* host);

DeviceDigest DeviceDigestOf(const TensorInfo& tensor, const Piece& piece);

}  // namespace shardkeep
