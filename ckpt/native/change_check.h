// Detects that a tensor was changed while a save copied it in the background.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "ckpt/device/snapshot.h"
#include "ckpt/model/state_dict.h"

namespace shardkeep {

// Returns a checksum of a few bytes at up to 16 places of a piece on the host, among them its two
// ends. It does not depend on the strides. An update of all elements shows as soon as it changes
// one of those bytes.
uint64_t SpotChecksum(DType dtype, const Piece& piece);

// Sets `spot_checksum` in the `pieces` at `places` that are on the host, unless they are snapshots.
void RecordSpotChecksums(std::span<TypedPiece> pieces, std::span<const size_t> places);

// Calls FailChanged for a tensor whose memory no longer gives the spot checksum that was recorded.
void RequireSameSpotChecksums(const StateDict& state, std::span<const TypedPiece> pieces);

// Throws Error (kInvalidArgument), which says that `tensor` was changed before its copy had ended.
[[noreturn]] void FailChanged(std::string_view tensor);

}  // namespace shardkeep
