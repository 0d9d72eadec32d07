// The snapshot: the copy in host memory from which an asynchronous save writes.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "ckpt/device/device_memory.h"
#include "ckpt/memory/buffer_pool.h"
#include "ckpt/model/tensor.h"

namespace shardkeep {

// A piece, with what a save has to know about its memory.
struct TypedPiece {
  DType dtype = DType::kF32;
  const Piece* piece = nullptr;
  bool is_snapshot = false;  // Whether the memory is a copy already, so that it needs no other.
  DeviceMemory* device = nullptr;  // The device that holds the memory, or null for the host.
  // The DigestTerm of the original, if the piece is a copy of device memory.
  std::optional<uint64_t> device_term;
  // The piece's SpotChecksum at the start of the save, if it is on the host and copied in the
  // background.
  std::optional<uint64_t> spot_checksum;
};

// Returns the device that holds some of `pieces`, or null if all are on the host.
DeviceMemory* DeviceOf(std::span<const TypedPiece> pieces);

// Fetches into the cache the descriptions of the pieces soon after the one numbered `i`. A save's
// caller waits for some loops over all pieces, and with small pieces most of that is cache misses.
void FetchAhead(std::span<const TypedPiece> pieces, size_t i);

// Holds copies of pieces. Its memory is reused from save to save, because faulting in new pages
// takes several times as long as the copy. If a piece is on a device, the memory is pinned, and is
// at most 1.6% larger than the copies. Reserve and Take throw Error (kIo) if it cannot be
// allocated.
class Snapshot {
 public:
  // Allocates room for `pieces`, and faults its pages in.
  void Reserve(std::span<const TypedPiece> pieces, int threads);

  // The DigestTerm of a piece on the host, which Take can compute while it copies.
  struct Term {
    const TensorInfo* tensor = nullptr;  // The piece's tensor, or null if no term is wanted.
    uint64_t value = 0;
  };

  // Copies `pieces`, except those with `is_snapshot`. `terms` is empty, or has one entry for each
  // piece. If `meanwhile` is given, it is called as soon as the device has begun to copy.
  void Take(std::span<const TypedPiece> pieces, int threads, std::span<Term> terms = {},
            const std::function<void()>& meanwhile = {});

  // Returns the copies that the last Take made of `pieces`, which are valid until the next Take or
  // Reserve. A piece with `is_snapshot` is returned as it is.
  std::vector<Piece> Copies(std::span<const TypedPiece> pieces) const;

  int64_t size_bytes() const { return buffer_.size(); }

 private:
  void Resize(int64_t size_bytes, const DeviceMemory* device);
  void PinFor(DeviceMemory* device);

  AlignedBuffer buffer_;
  std::shared_ptr<void> pin_;
};

}  // namespace shardkeep
