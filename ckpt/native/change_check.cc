#include "ckpt/native/change_check.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/digest/crc64.h"
#include "ckpt/memory/run_map.h"

namespace shardkeep {

uint64_t SpotChecksum(DType dtype, const Piece& piece) {
  constexpr int64_t kMostPlaces = 16;
  constexpr int64_t kBytesPerPlace = 16;
  const RunMap map(dtype, piece.box.shape, piece.strides, RowMajorStrides(piece.box.shape));
  // Each place costs the caller a cache miss, which adds up over many small tensors.
  const int64_t places = std::min(kMostPlaces, 2 + map.size_bytes() / (64 * kKiB));
  const int64_t size = std::min(kBytesPerPlace, map.size_bytes());
  std::array<std::byte, kMostPlaces * kBytesPerPlace> bytes = {};
  const auto* data = static_cast<const std::byte*>(piece.data);
  const int64_t last = map.size_bytes() - size;
  const int64_t distance = last / (places - 1);
  for (int64_t place = 0; place < places; ++place) {
    const int64_t at = place + 1 == places ? last : distance * place;
    std::byte* to = &bytes.at(place * kBytesPerPlace);
    if (map.is_contiguous() && size == kBytesPerPlace) {
      // With a constant size the copy is inlined, so the cache misses overlap.
      std::memcpy(to, data + at, kBytesPerPlace);
    } else {
      map.Copy({at, at + size}, data + map.FromOffset(at), to);
    }
  }
  return Crc64(std::span(bytes).first(places * kBytesPerPlace));
}

void RecordSpotChecksums(std::span<TypedPiece> pieces, std::span<const size_t> places) {
  for (const size_t place : places) {
    FetchAhead(pieces, place);
    TypedPiece& typed = pieces[place];
    if (typed.device != nullptr || typed.is_snapshot) continue;
    typed.spot_checksum = SpotChecksum(typed.dtype, *typed.piece);
  }
}

void RequireSameSpotChecksums(const StateDict& state, std::span<const TypedPiece> pieces) {
  size_t place = 0;
  for (const auto& [name, tensor] : state.tensors()) {
    for (const Piece& piece : tensor.pieces) {
      const TypedPiece& typed = pieces[place++];
      if (typed.spot_checksum && typed.spot_checksum != SpotChecksum(typed.dtype, piece))
        FailChanged(name);
    }
  }
}

void FailChanged(std::string_view tensor) {
  Fail(ErrorKind::kInvalidArgument,
       "tensor {} was changed before its background copy had ended, so nothing was saved. Wait "
       "until the save has copied the tensors before you change one, or save without a background "
       "copy.",
       Quoted(tensor));
}

}  // namespace shardkeep
