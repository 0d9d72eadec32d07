#include "ckpt/native/tensor_samples.h"

#include <algorithm>
#include <array>

#include "ckpt/digest/crc64.h"
#include "ckpt/memory/run_map.h"

namespace shardkeep {
namespace {

// Returns a checksum of the start of a piece, of its end, and of two places between them.
uint64_t SampleOf(DType dtype, const Piece& piece) {
  constexpr int64_t kPlaces = 4;
  constexpr int64_t kBytesPerPlace = 32;
  const RunMap map(dtype, piece.box.shape, piece.strides, RowMajorStrides(piece.box.shape));
  const int64_t size = std::min(kBytesPerPlace, map.size_bytes());
  std::array<std::byte, kPlaces * kBytesPerPlace> bytes = {};
  for (int64_t place = 0; place < kPlaces; ++place) {
    const int64_t at = (map.size_bytes() - size) * place / (kPlaces - 1);
    map.Copy({at, at + size}, static_cast<const std::byte*>(piece.data) + map.FromOffset(at),
             &bytes.at(place * kBytesPerPlace));
  }
  return Crc64(bytes);
}

}  // namespace

TensorSamples::TensorSamples(const StateDict& state, std::span<const TypedPiece> pieces) {
  size_t place = 0;
  for (const auto& [name, tensor] : state.tensors()) {
    for (const Piece& piece : tensor.pieces) {
      if (pieces[place++].piece != &piece || tensor.is_on_device || tensor.is_snapshot) continue;
      samples_.push_back({&tensor.info, &piece, SampleOf(tensor.info.dtype, piece)});
    }
  }
}

std::optional<std::string> TensorSamples::FindChanged() const {
  for (const auto& [tensor, piece, checksum] : samples_) {
    if (SampleOf(tensor->dtype, *piece) != checksum) return tensor->name;
  }
  return std::nullopt;
}

}  // namespace shardkeep
