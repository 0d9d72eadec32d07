#include "cuda/train/attention_trial.h"

#include <array>
#include <cmath>
#include <numeric>
#include <vector>

#include "cuda/kernels/training.h"
#include "train/device/bf16.h"
#include "train/device/philox.h"

namespace shardkeep::cuda {
namespace {

// Each kernel meets both plain tiles and a ragged one in the trial.
constexpr int32_t kTrialQueries = 67;
constexpr int32_t kTrialKeys = 131;

// The trial's matrices lie one after the other, and the results come last.
enum TrialPart : uint8_t {
  kTrialQ,
  kTrialK,
  kTrialV,
  kTrialDout,
  kTrialOut,
  kTrialDq,
  kTrialDk,
  kTrialDv,
  kTrialEnd
};

// Returns the first row of `part`.
constexpr int64_t TrialRowOf(int part) {
  constexpr std::array<int64_t, kTrialEnd> kRows = {kTrialQueries, kTrialKeys,    kTrialKeys,
                                                    kTrialQueries, kTrialQueries, kTrialQueries,
                                                    kTrialKeys,    kTrialKeys};
  return std::accumulate(kRows.begin(), kRows.begin() + part, int64_t{0});
}

std::vector<uint16_t> RunTrial(Queue& queue, HostRing& ring, AttentionMath math,
                               int64_t head_size) {
  std::vector<uint16_t> values(TrialRowOf(kTrialEnd) * head_size);
  for (size_t i = 0; i < values.size(); ++i) {
    const uint32_t draw = train::Philox(0, {static_cast<uint32_t>(i)})[0];
    values[i] = train::RoundToBf16(static_cast<float>(draw) * 0x1p-31F - 1);
  }
  const std::array<int32_t, 4> offsets = {0, kTrialQueries, 0, kTrialKeys};
  UseDevice(queue.ordinal());
  const DeviceBytes all = NewDeviceBytes(2 * std::ssize(values));
  const DeviceBytes device_offsets = NewDeviceBytes(sizeof offsets);
  const DeviceBytes log_sums = NewDeviceBytes(kTrialQueries * sizeof(float));
  ring.Upload(values.data(), all.get(), 2 * std::ssize(values));
  ring.Upload(offsets.data(), device_offsets.get(), sizeof offsets);
  const auto part = [&](TrialPart i) {
    return Matrix::Dense(all.get() + 2 * TrialRowOf(i) * head_size, DType::kBF16,
                         TrialRowOf(i + 1) - TrialRowOf(i), head_size);
  };
  const Matrix both_offsets = Matrix::Dense(device_offsets.get(), DType::kI32, 1, 4);
  const train::Attention attention = {
      .q = part(kTrialQ),
      .k = part(kTrialK),
      .v = part(kTrialV),
      .head_size = head_size,
      .scale = 3 / std::sqrt(static_cast<float>(head_size)),
      .causal = false,
      .offsets = both_offsets.Columns(0, 2),
      .max_length = kTrialQueries,
      .key_offsets = both_offsets.Columns(2, 2),
      .max_key_length = kTrialKeys,
      .log_sums = Matrix::Dense(log_sums.get(), DType::kF32, kTrialQueries, 1)};
  Attend(queue, math, attention, part(kTrialOut));
  AttendBackward(queue, math, attention, part(kTrialOut), part(kTrialDout), part(kTrialDq),
                 part(kTrialDk), part(kTrialDv));
  ring.WaitFor(ring.Download(all.get(), values.data(), 2 * std::ssize(values)));
  return values;
}

}  // namespace

bool TensorCoresAgree(Queue& queue, HostRing& ring, int64_t head_size) {
  const std::vector<uint16_t> exact = RunTrial(queue, ring, AttentionMath::kFp32, head_size);
  const std::vector<uint16_t> fast = RunTrial(queue, ring, AttentionMath::kTensorCores, head_size);
  for (int part = kTrialOut; part < kTrialEnd; ++part) {
    double squares = 0;
    double errors = 0;
    for (int64_t i = TrialRowOf(part) * head_size; i < TrialRowOf(part + 1) * head_size; ++i) {
      squares += std::pow(train::WidenBf16(exact[i]), 2);
      errors += std::pow(train::WidenBf16(exact[i]) - train::WidenBf16(fast[i]), 2);
    }
    // The roundings to BF16 make a relative error of about 2^-8.
    if (!(std::sqrt(errors) <= 0x1p-6 * std::sqrt(squares))) return false;
  }
  return true;
}

}  // namespace shardkeep::cuda
