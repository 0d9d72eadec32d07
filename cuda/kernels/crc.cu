// Computes a box's term of its tensor's CRC-64. ckpt/digest/crc64.h explains the algebra.
//
// A word of 8 bytes contributes itself times x^(8d), where d is the distance from its start to the
// tensor's end. A warp takes a tile of contiguous bytes, in lines of 512 bytes. Each lane keeps two
// sums by Horner's rule, so the only product in the loop is by x^(8 · 512), which takes eight
// look-ups.
#include "ckpt/device/device_memory.h"
#include "ckpt/digest/polynomial.h"
#include "cuda/kernels/checkpoint.h"
#include "cuda/kernels/run_offsets.cuh"

namespace shardkeep::cuda {
namespace {

using polynomial::MultiplyByBits;

constexpr int kLineBytes = kLanes * 16;
constexpr int64_t kCrcTileBytes = 32 * kKiB;
constexpr int kLookUps = 8 * 256;

}  // namespace

struct CrcTables {
  // The product with x^(8 · 512) of each value of each byte of a sum.
  uint64_t past_line[kLookUps];
  uint64_t past_words[2 * kLanes];  // Element i is x^(64 (i + 1)).
  uint64_t past_bytes[2 * kLanes];  // Element i is x^(8 · 2^i).
};

namespace {

__global__ void FillCrcTablesKernel(CrcTables* tables) {
  constexpr uint64_t kPastLine = polynomial::PowerOfX(8 * kLineBytes);
  const int thread = threadIdx.x;
  for (int i = thread; i < kLookUps; i += kThreads) {
    tables->past_line[i] =
        MultiplyByBits(static_cast<uint64_t>(i % 256) << (i / 256 * 8), kPastLine);
  }
  if (thread >= 2 * kLanes) return;
  tables->past_words[thread] = polynomial::PowerOfX(64 * (thread + 1));
  uint64_t power = polynomial::PowerOfX(8);
  for (int i = 0; i < thread; ++i) power = MultiplyByBits(power, power);
  tables->past_bytes[thread] = power;
}

__device__ __forceinline__ uint64_t PastLine(const uint64_t* table, uint64_t sum) {
  uint64_t product = 0;
#pragma unroll
  for (int byte = 0; byte < 8; ++byte) product ^= table[256 * byte + (sum >> 8 * byte & 0xff)];
  return product;
}

// Returns the 16 bytes of `tile` from offset `at` on. `at` may be negative, and the bytes before
// the tile are then zeros.
__device__ __forceinline__ ulonglong2 LoadWords(const std::byte* tile, int at) {
  if (at >= 0 && IsAligned(tile + at, 16)) return *reinterpret_cast<const ulonglong2*>(tile + at);
  ulonglong2 words = {0, 0};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (at + i >= 0) words.x |= static_cast<uint64_t>(tile[at + i]) << 8 * i;
    if (at + 8 + i >= 0) words.y |= static_cast<uint64_t>(tile[at + 8 + i]) << 8 * i;
  }
  return words;
}

// Returns the CRC remainder of the `size` bytes at `tile`. Lines are counted from the tile's end,
// since zeros in front change nothing.
__device__ __forceinline__ uint64_t RemainderOf(const CrcTables* tables, const std::byte* tile,
                                                int size) {
  const uint64_t* const table = Shared<uint64_t>();
  uint64_t first = 0;
  uint64_t second = 0;
  for (int line = (size - 1) % kLineBytes + 1 - kLineBytes; line < size; line += kLineBytes) {
    const ulonglong2 words = LoadWords(tile, line + 16 * Lane());
    first = PastLine(table, first) ^ words.x;
    second = PastLine(table, second) ^ words.y;
  }
  const uint64_t* const factors = tables->past_words + 2 * (kLanes - 1 - Lane());
  return ReduceLanes(MultiplyByBits(first, factors[1]) ^ MultiplyByBits(second, factors[0]),
                     [](uint64_t a, uint64_t b) { return a ^ b; });
}

// Returns x^(8 · bytes). The whole warp computes it, and each lane contributes the factors for two
// bits of `bytes`.
__device__ __forceinline__ uint64_t PastBytes(const CrcTables* tables, int64_t bytes) {
  const auto factor = [&](int bit) {
    return (bytes >> bit & 1) != 0 ? tables->past_bytes[bit] : polynomial::kOne;
  };
  return ReduceLanes(MultiplyByBits(factor(kLanes + Lane()), factor(Lane())),
                     [](uint64_t a, uint64_t b) { return MultiplyByBits(a, b); });
}

struct CrcJob {
  const CrcTables* tables;
  const std::byte* dense;
  Range positions;
  Range tiles;  // The tiles to process, numbered through all runs of the box.
  int64_t tiles_per_run;
  int64_t bytes_to_end;
};

__global__ void DigestTermKernel(const __grid_constant__ RunOffsets in_tensor, CrcJob job,
                                 unsigned long long* term) {
  for (int i = threadIdx.x; i < kLookUps; i += kThreads) {
    Shared<uint64_t>()[i] = job.tables->past_line[i];
  }
  __syncthreads();
  uint64_t sum = 0;
  for (int64_t tile = job.tiles.begin + GridWarp(); tile < job.tiles.end; tile += GridWarps()) {
    const int64_t run = tile / job.tiles_per_run;
    const int64_t run_start = run * in_tensor.run_bytes;
    const int64_t start = run_start + tile % job.tiles_per_run * kCrcTileBytes;
    const Range bytes = Intersect(
        job.positions, {start, Least(start + kCrcTileBytes, run_start + in_tensor.run_bytes)});
    const uint64_t remainder =
        RemainderOf(job.tables, job.dense + (bytes.begin - job.positions.begin),
                    static_cast<int>(bytes.end - bytes.begin));
    const int64_t end_in_tensor = in_tensor.Of(run) + (bytes.end - run_start);
    sum ^= MultiplyByBits(remainder, PastBytes(job.tables, job.bytes_to_end - end_in_tensor));
  }
  // An atomic is safe here, since XOR, unlike a sum of floats, does not depend on the order.
  if (Lane() == 0 && sum != 0) atomicXor(term, sum);
}

}  // namespace

int64_t CrcTablesBytes() { return sizeof(CrcTables); }

void FillCrcTables(Queue& queue, CrcTables* tables) {
  Launch(queue, {1}, "preparing checksums", FillCrcTablesKernel, tables);
}

void AddDigestTerm(Queue& queue, const CrcTables* tables, const DeviceDigest& box, Range positions,
                   const std::byte* dense, uint64_t* term) {
  if (positions.empty()) return;
  const int64_t run_bytes = box.in_tensor.run_bytes;
  const int64_t per_run = CeilDiv(run_bytes, kCrcTileBytes);
  const auto tile_of = [&](int64_t position) {
    return position / run_bytes * per_run + position % run_bytes / kCrcTileBytes;
  };
  const Range tiles = {tile_of(positions.begin), tile_of(positions.end - 1) + 1};
  Launch(queue, GridFor(queue, tiles.size(), kWarps, kLookUps * sizeof(uint64_t)),
         "starting a checksum", DigestTermKernel, RunOffsets(box.in_tensor),
         CrcJob{tables, dense, positions, tiles, per_run, box.bytes_to_end},
         reinterpret_cast<unsigned long long*>(term));
}

}  // namespace shardkeep::cuda
