#include "ckpt/device/device_reader.h"

#include <algorithm>
#include <vector>

#include "ckpt/device/device_memory.h"
#include "ckpt/device/device_piece.h"
#include "ckpt/device/double_buffer.h"
#include "ckpt/model/tiling.h"

namespace shardkeep {
namespace {

// The size of a staging buffer. It is enough to keep all threads of a read busy for most of its
// time.
constexpr int64_t kStagedBytes = 64 * kMiB;
constexpr int64_t kStagedAlignment = 256;

struct StagedTile {
  size_t read = 0;
  Box box;
  Range place;  // The tile's bytes in the staging buffer.
};

std::vector<std::vector<StagedTile>> PlanTurns(std::span<const TensorRead> reads,
                                               std::span<const DType> dtypes) {
  std::vector<std::vector<StagedTile>> turns;
  int64_t used = 0;
  for (size_t read = 0; read < reads.size(); ++read) {
    const Tiling tiles(reads[read].piece.box, dtypes[read], kStagedBytes);
    for (int64_t i = 0; i < tiles.size(); ++i) {
      const int64_t size = ByteCount(dtypes[read], ElementCount(tiles[i].shape));
      if (turns.empty() || used + size > kStagedBytes) {
        turns.emplace_back();
        used = 0;
      }
      turns.back().push_back({read, tiles[i], {used, used + size}});
      used = RoundUp(used + size, kStagedAlignment);
    }
  }
  return turns;
}

}  // namespace

void ReadToDevice(DeviceMemory& device, std::span<const TensorRead> reads,
                  std::span<const DType> dtypes, const HostReader& read) {
  const std::vector<std::vector<StagedTile>> turns = PlanTurns(reads, dtypes);
  if (turns.empty()) return;
  int64_t size_bytes = 0;
  for (const auto& tiles : turns) size_bytes = std::max(size_bytes, tiles.back().place.end);
  DoubleBuffer buffers(device, size_bytes);
  for (int64_t turn = 0; turn < std::ssize(turns); ++turn) {
    std::byte* const buffer = buffers.Await(turn);
    std::vector<TensorRead> staged;
    std::vector<DType> staged_dtypes;
    std::vector<DeviceCopy> copies;
    for (const auto& [index, box, place] : turns[turn]) {
      const DType dtype = staged_dtypes.emplace_back(dtypes[index]);
      staged.push_back({reads[index].tensor, DensePiece(box, buffer + place.begin)});
      copies.push_back(DeviceCopyOf(dtype, SubPiece(reads[index].piece, dtype, box),
                                    {0, place.size()}, buffer + place.begin));
    }
    read(staged, staged_dtypes);
    buffers.Start(turn, DeviceMemory::Direction::kToDevice, copies);
  }
  buffers.Await(0);
  buffers.Await(1);
}

}  // namespace shardkeep
