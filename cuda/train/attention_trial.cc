#include "cuda/train/attention_trial.h"

#include <array>
#include <cmath>
#include <vector>

#include "cuda/kernels/training.h"
#include "train/device/bf16.h"
#include "train/device/philox.h"

namespace shardkeep::cuda {
namespace {

// The trial has more tokens than one tile. Its eight matrices are q, k, v and dout, and then out,
// dq, dk and dv.
constexpr int32_t kTrialTokens = 67;
constexpr int64_t kTrialParts = 8;

std::vector<uint16_t> RunTrial(Queue& queue, HostRing& ring, AttentionMath math,
                               int64_t head_size) {
  const int64_t part_size = kTrialTokens * head_size;
  std::vector<uint16_t> values(kTrialParts * part_size);
  for (size_t i = 0; i < values.size(); ++i) {
    const uint32_t draw = train::Philox(0, {static_cast<uint32_t>(i)})[0];
    values[i] = train::RoundToBf16(static_cast<float>(draw) * 0x1p-31F - 1);
  }
  const std::array<int32_t, 2> offsets = {0, kTrialTokens};
  UseDevice(queue.ordinal());
  const DeviceBytes all = NewDeviceBytes(2 * std::ssize(values));
  const DeviceBytes device_offsets = NewDeviceBytes(sizeof offsets);
  const DeviceBytes log_sums = NewDeviceBytes(kTrialTokens * sizeof(float));
  ring.Upload(values.data(), all.get(), 2 * std::ssize(values));
  ring.Upload(offsets.data(), device_offsets.get(), sizeof offsets);
  const auto part = [&](int64_t i) {
    return Matrix::Dense(all.get() + 2 * i * part_size, DType::kBF16, kTrialTokens, head_size);
  };
  const train::Attention attention = {
      .q = part(0),
      .k = part(1),
      .v = part(2),
      .head_size = head_size,
      .scale = 3 / std::sqrt(static_cast<float>(head_size)),
      .offsets = Matrix::Dense(device_offsets.get(), DType::kI32, 1, 2),
      .max_length = kTrialTokens,
      .log_sums = Matrix::Dense(log_sums.get(), DType::kF32, kTrialTokens, 1)};
  Attend(queue, math, attention, part(4));
  AttendBackward(queue, math, attention, part(4), part(3), part(5), part(6), part(7));
  values.resize(4 * part_size);
  ring.WaitFor(ring.Download(part(4).data, values.data(), 2 * std::ssize(values)));
  return values;
}

}  // namespace

bool TensorCoresAgree(Queue& queue, HostRing& ring, int64_t head_size) {
  const std::vector<uint16_t> exact = RunTrial(queue, ring, AttentionMath::kFp32, head_size);
  const std::vector<uint16_t> fast = RunTrial(queue, ring, AttentionMath::kTensorCores, head_size);
  const int64_t part_size = kTrialTokens * head_size;
  for (int64_t first = 0; first < std::ssize(exact); first += part_size) {
    double squares = 0;
    double errors = 0;
    for (int64_t i = first; i < first + part_size; ++i) {
      squares += std::pow(train::WidenBf16(exact[i]), 2);
      errors += std::pow(train::WidenBf16(exact[i]) - train::WidenBf16(fast[i]), 2);
    }
    // The roundings to BF16 make a relative error of about 2^-8.
    if (!(std::sqrt(errors) <= 0x1p-6 * std::sqrt(squares))) return false;
  }
  return true;
}

}  // namespace shardkeep::cuda
