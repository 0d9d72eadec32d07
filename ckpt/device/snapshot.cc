#include "ckpt/device/snapshot.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <new>

#include "ckpt/base/fail.h"
#include "ckpt/base/parallel.h"
#include "ckpt/base/text.h"
#include "ckpt/device/device_memory.h"
#include "ckpt/device/device_piece.h"
#include "ckpt/digest/crc_copy.h"
#include "ckpt/digest/digest_term.h"
#include "ckpt/memory/run_map.h"
#include "ckpt/memory/streaming_copy.h"

namespace shardkeep {
namespace {

constexpr int64_t kTaskBytes = 4 * kMiB;
// A snapshot of this size or more is copied past the processor's cache. A smaller one stays in the
// cache until it is written.
constexpr int64_t kStreamingFromBytes = 8 * kMiB;
constexpr int64_t kShortestStreamedRun = kKiB;

int64_t SizeOf(const TypedPiece& typed) {
  return typed.is_snapshot ? 0 : ByteCount(typed.dtype, ElementCount(typed.piece->box.shape));
}

// Fetches the first bytes of a piece soon after the one numbered `i`. The processor fetches the
// rest by itself, once it has seen them read in order.
void FetchBytesAhead(std::span<const TypedPiece> pieces, std::span<const int64_t> offsets,
                     size_t i) {
  const size_t soon = i + 4;
  if (soon >= pieces.size() || pieces[soon].device != nullptr) return;
  const auto* data = static_cast<const std::byte*>(pieces[soon].piece->data);
  const int64_t size = std::min(offsets[soon + 1] - offsets[soon], kKiB / 2);
  for (int64_t at = 0; at < size; at += kCacheLineBytes) __builtin_prefetch(data + at);
}

// Returns the offset of each piece in the snapshot, followed by the total size.
std::vector<int64_t> OffsetsOf(std::span<const TypedPiece> pieces) {
  std::vector<int64_t> offsets = {0};
  offsets.reserve(pieces.size() + 1);
  for (size_t i = 0; i < pieces.size(); ++i) {
    FetchAhead(pieces, i);
    offsets.push_back(offsets.back() + RoundUp(SizeOf(pieces[i]), kCacheLineBytes));
  }
  return offsets;
}

// Returns the map from the memory of `typed` to its copy.
RunMap MapOf(const TypedPiece& typed) {
  const Dims& shape = typed.piece->box.shape;
  return {typed.dtype, shape, typed.piece->strides, RowMajorStrides(shape)};
}

// Copies the bytes of `typed` at `positions` to the same positions of `to`.
void CopyPart(const TypedPiece& typed, std::byte* to, Range positions, bool streaming) {
  const auto* from = static_cast<const std::byte*>(typed.piece->data);
  if (positions.size() < kShortestStreamedRun && IsDense(*typed.piece)) {
    std::memcpy(to + positions.begin, from + positions.begin, positions.size());
    return;
  }
  const RunMap map = MapOf(typed);
  if (streaming && map.run_bytes() >= kShortestStreamedRun) {
    map.ForEachRun(positions, [&](int64_t from_offset, int64_t to_offset, int64_t size) {
      StreamingCopy(from + from_offset, to + to_offset, size);
    });
  } else {
    map.Copy(positions, from + map.FromOffset(positions.begin), to + positions.begin);
  }
}

// Copies as CopyPart does, and returns what `positions` contribute to the piece's DigestTerm.
uint64_t CopyPartWithTerm(const TypedPiece& typed, const TensorInfo& tensor, std::byte* copy,
                          Range positions, bool streaming) {
  constexpr int64_t kStepBytes = 128 * kKiB;  // A step stays in the cache for its second reading.
  const Box& box = typed.piece->box;
  const RunMap map = MapOf(typed);
  streaming = streaming && map.is_contiguous() && positions.size() >= kShortestStreamedRun;
  const bool is_fused = streaming && HasWideCrc() && IsContiguousIn(box, WholeBox(tensor.shape));
  const int64_t step_bytes = is_fused ? positions.size() : kStepBytes;
  DigestTerm term(tensor, box);
  for (int64_t at = positions.begin; at < positions.end; at += step_bytes) {
    const int64_t size = std::min(step_bytes, positions.end - at);
    const auto* from = static_cast<const std::byte*>(typed.piece->data) + map.FromOffset(at);
    std::byte* const to = copy + at;
    if (is_fused) {
      const ByteCopy whole{from, to, size};
      term.Add(at, ByteSpan(from, size),
               ~WideCrc64(ByteSpan(from, size), ~uint64_t{0}, {&whole, 1}));
    } else if (streaming) {
      term.Add(at, ByteSpan(from, size));
      StreamingCopy(from, to, size);
    } else {
      map.Copy({at, at + size}, from, to);
      term.Add(at, ByteSpan(to, size));
    }
  }
  if (is_fused) FinishCopies();
  return term.value();
}

}  // namespace

DeviceMemory* DeviceOf(std::span<const TypedPiece> pieces) {
  const auto found = std::ranges::find_if(pieces, &TypedPiece::device);
  return found == pieces.end() ? nullptr : found->device;
}

void FetchAhead(std::span<const TypedPiece> pieces, size_t i) {
  // A Piece is fetched first, and some pieces later the arrays that it points to.
  constexpr size_t kAhead = 6;
  if (i + 2 * kAhead >= pieces.size()) return;
  __builtin_prefetch(&pieces[i + 2 * kAhead].piece->box.shape);
  __builtin_prefetch(&pieces[i + 2 * kAhead].piece->strides);
  const Piece& soon = *pieces[i + kAhead].piece;
  __builtin_prefetch(soon.box.shape.data());
  __builtin_prefetch(soon.strides.data());
}

void Snapshot::PinFor(DeviceMemory* device) {
  if (device == nullptr || pin_ || buffer_.size() == 0) return;
  pin_ = device->Pin({buffer_.data(), static_cast<size_t>(buffer_.size())});
}

void Snapshot::Resize(int64_t size_bytes, const DeviceMemory* device) {
  // The system can neither swap pinned memory nor give it to anyone else, so little may lie idle.
  const int64_t most_idle_bytes = device != nullptr || pin_ ? size_bytes / 64 : size_bytes;
  if (size_bytes <= buffer_.size() && buffer_.size() - size_bytes <= most_idle_bytes) return;
  // Pinning takes seconds, and a state that has grown once, as with a list of losses, will again.
  if (pin_ && size_bytes > buffer_.size()) size_bytes += size_bytes / 200;
  pin_.reset();
  buffer_ = {};
  try {
    buffer_ = AlignedBuffer(size_bytes);
  } catch (const std::bad_alloc&) {
    Fail(ErrorKind::kIo,
         "out of memory for a snapshot of {}. A blocking save needs none, so use that.",
         FormatBytes(size_bytes));
  }
  // Without this, each fork, as of a data loader's workers, would make every page fault again.
  if (size_bytes > 0) madvise(buffer_.data(), size_bytes, MADV_DONTFORK);
}

void Snapshot::Reserve(std::span<const TypedPiece> pieces, int threads) {
  Resize(OffsetsOf(pieces).back(), DeviceOf(pieces));
  ParallelFor(CeilDiv(buffer_.size(), kTaskBytes), threads, [&](int64_t task) {
    const int64_t end = std::min(buffer_.size(), (task + 1) * kTaskBytes);
    for (int64_t at = task * kTaskBytes; at < end; at += 4 * kKiB) buffer_.data()[at] = {};
  });
  PinFor(DeviceOf(pieces));
}

std::vector<Piece> Snapshot::Copies(std::span<const TypedPiece> pieces) const {
  const std::vector<int64_t> offsets = OffsetsOf(pieces);
  std::vector<Piece> copies;
  copies.reserve(pieces.size());
  for (size_t i = 0; i < pieces.size(); ++i) {
    const Piece& piece = *pieces[i].piece;
    copies.push_back(pieces[i].is_snapshot ? piece
                                           : DensePiece(piece.box, buffer_.data() + offsets[i]));
  }
  return copies;
}

void Snapshot::Take(std::span<const TypedPiece> pieces, int threads, std::span<Term> terms,
                    const std::function<void()>& meanwhile) {
  const std::vector<int64_t> offsets = OffsetsOf(pieces);
  const int64_t total_bytes = offsets.back();
  DeviceMemory* const device = DeviceOf(pieces);
  Resize(total_bytes, device);
  std::vector<DeviceCopy> downloads;
  for (size_t i = 0; device != nullptr && i < pieces.size(); ++i) {
    const TypedPiece& typed = pieces[i];
    if (typed.device == nullptr || typed.is_snapshot) continue;
    downloads.push_back(
        DeviceCopyOf(typed.dtype, *typed.piece, {0, SizeOf(typed)}, buffer_.data() + offsets[i]));
  }
  std::unique_ptr<DeviceMemory::Work> download;
  if (!downloads.empty()) {
    PinFor(device);
    download = device->StartCopies(DeviceMemory::Direction::kToHost, downloads);
  }
  if (meanwhile) meanwhile();
  ParallelFor(CeilDiv(total_bytes, kTaskBytes), threads, [&](int64_t task) {
    const Range mine{task * kTaskBytes, std::min(total_bytes, (task + 1) * kTaskBytes)};
    for (size_t i = std::ranges::upper_bound(offsets, mine.begin) - offsets.begin() - 1;
         offsets[i] < mine.end; ++i) {
      FetchAhead(pieces, i);
      FetchBytesAhead(pieces, offsets, i);
      const Range part =
          Intersect({0, SizeOf(pieces[i])}, {mine.begin - offsets[i], mine.end - offsets[i]});
      if (part.empty() || pieces[i].device != nullptr) continue;
      const bool streaming = total_bytes >= kStreamingFromBytes;
      std::byte* const to = buffer_.data() + offsets[i];
      if (terms.empty() || terms[i].tensor == nullptr) {
        CopyPart(pieces[i], to, part, streaming);
      } else {
        std::atomic_ref(terms[i].value) ^=
            CopyPartWithTerm(pieces[i], *terms[i].tensor, to, part, streaming);
      }
    }
    FinishStreamingCopies();
  });
  if (download) download->Wait();
}

}  // namespace shardkeep
