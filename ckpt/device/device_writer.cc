#include "ckpt/device/device_writer.h"

#include <algorithm>

#include "ckpt/device/device_piece.h"

namespace shardkeep {

std::byte* DeviceWriter::Stage(DType dtype, const Piece& piece) {
  const int64_t size_bytes = ByteCount(dtype, ElementCount(piece.box.shape));
  if (size_bytes > capacity_bytes_) {
    Finish();
    capacity_bytes_ = std::max(size_bytes, 16 * kMiB);
    buffers_.emplace(device_, capacity_bytes_);
  }
  if (used_bytes_ + size_bytes > capacity_bytes_) StartCopies();
  std::byte* const place = buffers_.value().Await(turn_) + used_bytes_;
  copies_.push_back(DeviceCopyOf(dtype, piece, {0, size_bytes}, place));
  used_bytes_ = RoundUp(used_bytes_ + size_bytes, 256);
  return place;
}

void DeviceWriter::Finish() {
  if (!buffers_) return;
  if (!copies_.empty()) StartCopies();
  buffers_.value().Await(0);
  buffers_.value().Await(1);
}

void DeviceWriter::StartCopies() {
  buffers_.value().Start(turn_++, DeviceMemory::Direction::kToDevice, copies_);
  copies_.clear();
  used_bytes_ = 0;
}

}  // namespace shardkeep
