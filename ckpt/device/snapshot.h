#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "ckpt/device/device_memory.h"
#include "ckpt/memory/buffer_pool.h"
#include "ckpt/model/tensor.h"

namespace shardkeep {

struct TypedPiece {
  DType dtype = DType::kF32;
  const Piece* piece = nullptr;
  bool is_snapshot = false;             // It serves as its own copy.
  DeviceMemory* device = nullptr;       // Null for host memory.
  std::optional<uint64_t> device_term;  // Of a copy on the host: the DigestTerm of its original.
  // If the piece is copied in the background: what SpotChecksum gave when the save was started.
  std::optional<uint64_t> spot_checksum;
};

// The device that some of them are on, or null.
DeviceMemory* DeviceOf(std::span<const TypedPiece> pieces);

// Copies of pieces, in memory that serves again and again: faulting in new pages takes several
// times as long as the copy. It is pinned if a piece is on a device. Both methods throw Error (kIo)
// if the memory is not to be had.
class Snapshot {
 public:
  // Makes room for these pieces, and faults it in.
  void Reserve(std::span<const TypedPiece> pieces, int threads);

  // The DigestTerm of a piece on the host, which the copy can find in the same pass.
  struct Term {
    const TensorInfo* tensor = nullptr;  // The piece's tensor, or null if no term is wanted.
    uint64_t value = 0;
  };

  // Returns the copies, which last until the next call. `terms` is empty, or has one for each
  // piece.
  std::vector<Piece> Take(std::span<const TypedPiece> pieces, int threads,
                          std::span<Term> terms = {});

  int64_t size_bytes() const { return buffer_.size(); }

 private:
  void Resize(int64_t size_bytes);
  void PinFor(DeviceMemory* device);

  AlignedBuffer buffer_;
  std::shared_ptr<void> pin_;
};

}  // namespace shardkeep
