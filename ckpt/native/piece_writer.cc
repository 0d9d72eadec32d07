#include "ckpt/native/piece_writer.h"

#include <algorithm>
#include <atomic>
#include <vector>

#include "ckpt/base/parallel.h"
#include "ckpt/base/progress.h"
#include "ckpt/device/device_memory.h"
#include "ckpt/device/device_piece.h"
#include "ckpt/device/double_buffer.h"
#include "ckpt/memory/run_map.h"

namespace shardkeep {
namespace {

// The most pinned memory that a blocking save takes, whatever its number of threads.
constexpr int64_t kMostPinnedBytes = 256 * kMiB;

// The bytes of one item within one segment.
struct SegmentPart {
  size_t item = 0;
  Range positions;
  int64_t offset = 0;  // The offset of the bytes in the segment.
};

// A segment of the file that holds bytes of pieces.
struct SegmentStart {
  int64_t offset = 0;
  size_t first_item = 0;
};

std::vector<SegmentStart> SegmentsOf(const ShardWriter& writer, size_t items) {
  const int64_t segment_bytes = writer.segment_bytes();
  std::vector<SegmentStart> segments;
  for (size_t item = 0; item < items; ++item) {
    const Range whole = writer.RangeOf(item);
    for (int64_t at = RoundDown(whole.begin, segment_bytes); at < whole.end; at += segment_bytes) {
      if (segments.empty() || segments.back().offset != at) segments.push_back({at, item});
    }
  }
  return segments;
}

class PieceWriter {
 public:
  PieceWriter(ShardWriter& writer, std::span<const TypedPiece> pieces, ProgressMeter& meter)
      : writer_(writer),
        pieces_(pieces),
        meter_(meter),
        segments_(SegmentsOf(writer, pieces.size())) {}

  int64_t size() const { return std::ssize(segments_); }

  // Gives the writer the parts of `segment`. `staged` is the staging buffer that holds those of
  // them that are in device memory, or null.
  void Put(int64_t segment, const std::byte* staged) {
    for (const auto& [item, positions, offset] : PartsOf(segment)) {
      if (staged != nullptr && pieces_[item].device != nullptr) {
        writer_.Put(item, positions.begin, ByteSpan(staged + offset, positions.size()));
      } else {
        PutFromHost(item, positions);
      }
      meter_.Add(positions.size());
    }
  }

  // Takes segments until none is left, and fetches each while it writes the one before.
  void PutStaged(DeviceMemory& device) {
    try {
      DoubleBuffer buffers(device, writer_.segment_bytes());
      int64_t segment = Fetch(buffers, 0);
      for (int64_t turn = 0; segment < size(); ++turn) {
        const int64_t next = Fetch(buffers, turn + 1);
        Put(segment, buffers.Await(turn));
        segment = next;
      }
    } catch (...) {
      untaken_ = size();
      throw;
    }
  }

 private:
  std::vector<SegmentPart> PartsOf(int64_t segment) const {
    const auto [start, first_item] = segments_[segment];
    std::vector<SegmentPart> parts;
    for (size_t item = first_item; item < pieces_.size(); ++item) {
      const Range whole = writer_.RangeOf(item);
      const Range part = Intersect(whole, {start, start + writer_.segment_bytes()});
      if (part.empty()) break;
      parts.push_back(
          {item, {part.begin - whole.begin, part.end - whole.begin}, part.begin - start});
    }
    return parts;
  }

  void PutFromHost(size_t item, Range positions) {
    const Piece& piece = *pieces_[item].piece;
    const RunMap map(pieces_[item].dtype, piece.box.shape, piece.strides,
                     RowMajorStrides(piece.box.shape));
    writer_.Put(item, positions, [&](int64_t position, MutableByteSpan out) {
      map.Copy({position, position + std::ssize(out)},
               static_cast<const std::byte*>(piece.data) + map.FromOffset(position), out.data());
    });
  }

  int64_t Fetch(DoubleBuffer& buffers, int64_t turn) {
    const int64_t segment = untaken_++;
    if (segment >= size()) return segment;
    std::byte* const staged = buffers.Await(turn);
    std::vector<DeviceCopy> copies;
    for (const auto& [item, positions, offset] : PartsOf(segment)) {
      const TypedPiece& typed = pieces_[item];
      if (typed.device == nullptr) continue;
      copies.push_back(DeviceCopyOf(typed.dtype, *typed.piece, positions, staged + offset));
    }
    buffers.Start(turn, DeviceMemory::Direction::kToHost, copies);
    return segment;
  }

  ShardWriter& writer_;
  std::span<const TypedPiece> pieces_;
  ProgressMeter& meter_;
  const std::vector<SegmentStart> segments_;
  std::atomic<int64_t> untaken_ = 0;
};

}  // namespace

void WritePieces(ShardWriter& writer, std::span<const TypedPiece> pieces, int threads,
                 ProgressMeter& meter) {
  PieceWriter piece_writer(writer, pieces, meter);
  if (DeviceMemory* const device = DeviceOf(pieces)) {
    const int64_t most_threads = kMostPinnedBytes / (2 * writer.segment_bytes());
    ParallelFor(std::min({int64_t{threads}, most_threads, piece_writer.size()}), threads,
                [&](int64_t) { piece_writer.PutStaged(*device); });
  } else {
    ParallelFor(piece_writer.size(), threads,
                [&](int64_t segment) { piece_writer.Put(segment, nullptr); });
  }
}

}  // namespace shardkeep
