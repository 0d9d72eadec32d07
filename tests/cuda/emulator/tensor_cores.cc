#include "tests/cuda/emulator/tensor_cores.h"

#include <array>
#include <bit>
#include <cstring>

#include "tests/cuda/emulator/blocks.h"
#include "tests/cuda/emulator/machine.h"
#include "train/device/bf16.h"

namespace shardkeep::emulator {
namespace {

// A map from a lane's value number v to an element. The element's index is the sum of a stride for
// each of lane % 4, lane / 4 and the bits of v.
struct LaneLayout {
  int in_quad;
  int quad;
  std::array<int, 3> bits;

  constexpr int IndexOf(unsigned lane, int v) const {
    return static_cast<int>(lane % 4 * in_quad + lane / 4 * quad) + (v & 1) * bits[0] +
           (v >> 1 & 1) * bits[1] + (v >> 2) * bits[2];
  }
};

constexpr LaneLayout kA = {32, 1, {16, 8, 128}};  // The index is m + 16k.
constexpr LaneLayout kB = {16, 1, {8, 64}};       // The index is n + 8k.
constexpr LaneLayout kC = {32, 1, {16, 8}};       // The index is m + 16n.
// The index is 8 times the lane that points to the row, plus the column.
constexpr LaneLayout kLoaded = {2, 8, {1, 64, 128}};
constexpr LaneLayout kLoadedTransposed = {16, 1, {8, 64, 128}};

using Halves = std::array<uint16_t, 12>;

}  // namespace

uint4 LoadFourMatrices(const uint16_t* row, bool is_transposed) {
  if (!IsInBlockMemory(row, 16)) Trap("a row of ldmatrix is not aligned, or not in shared memory");
  LaneValue mine = {};
  std::memcpy(mine.data(), row, 16);
  const LaneValue* const rows = ShareWithWarp(mine);
  std::array<uint16_t, 8> values = {};
  for (int v = 0; v < 8; ++v) {
    const int index = (is_transposed ? kLoadedTransposed : kLoaded).IndexOf(threadIdx.x % 32, v);
    values[v] = std::bit_cast<Halves>(rows[index / 8])[index % 8];
  }
  return std::bit_cast<uint4>(values);
}

void MultiplyAndAdd(uint4 a, uint32_t b0, uint32_t b1, float* sum) {
  // The first lane to continue multiplies for the whole warp. No other warp runs until all lanes
  // have their parts.
  static std::array<float, 128> product;
  const unsigned lane = threadIdx.x % 32;
  const LaneValue* const lanes =
      ShareWithWarp(std::bit_cast<LaneValue>(std::array<uint32_t, 6>{a.x, a.y, a.z, a.w, b0, b1}));
  const Settings& settings = TheMachine().settings;
  if (lane == (settings.is_reversed ? 31 : 0)) {
    std::array<float, 256> left = {};
    std::array<float, 128> right = {};
    for (unsigned each = 0; each < 32; ++each) {
      const auto halves = std::bit_cast<Halves>(lanes[each]);
      for (int v = 0; v < 8; ++v) left[kA.IndexOf(each, v)] = train::WidenBf16(halves[v]);
      for (int v = 0; v < 4; ++v) right[kB.IndexOf(each, v)] = train::WidenBf16(halves[8 + v]);
    }
    product = {};
    for (int k = settings.tensor_cores_are_wrong ? 1 : 0; k < 16; ++k) {
      for (int n = 0; n < 8; ++n) {
        for (int m = 0; m < 16; ++m) product[m + 16 * n] += left[m + 16 * k] * right[n + 8 * k];
      }
    }
  }
  for (int v = 0; v < 4; ++v) sum[v] += product[kC.IndexOf(lane, v)];
}

}  // namespace shardkeep::emulator
