// Describes a Piece in the form that DeviceMemory takes.
#pragma once

#include "ckpt/device/device_memory.h"
#include "ckpt/model/tensor.h"

namespace shardkeep {

// Returns a copy between `host` and the bytes at `positions` of `piece`, which is in device memory.
DeviceCopy DeviceCopyOf(DType dtype, const Piece& piece, Range positions, std::byte* host);

DeviceDigest DeviceDigestOf(const TensorInfo& tensor, const Piece& piece);

}  // namespace shardkeep
