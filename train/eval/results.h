#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/model/state_dict.h"
#include "train/strategy/strategy.h"

namespace shardkeep::train {

// Collective. Throws Error (kAlreadyExists) unless `path` is free, or holds earlier results and is
// not `batch_path`.
void RequireRoomForResults(const std::string& path, const std::string& batch_path,
                           const Context& context);

// Keeps this rank's part of what an evaluation gives, on the host and in F32.
class Results final : public Callback {
 public:
  // `shape` is that of the logits. Each micro-batch is this rank's shard of one sample.
  Results(Dims shape, std::span<const MicroBatch> micro_batches, Strategy& strategy,
          Device& device);

  void OnOutput(int micro_batch, const Matrix& output) override;

  // After the strategy has finished.
  void AddGrads(double divisor);
  void AddLoss(double loss);
  void AddIntegers(const std::string& name, const Dims& shape, std::vector<int64_t> values);

  // Collective. As one safetensors file. No rank needs room for more than its own part.
  void Write(const std::string& path, const Context& context) const;

 private:
  std::vector<float>& Download(const Matrix& x);

  Dims shape_;
  std::span<const MicroBatch> micro_batches_;
  Strategy& strategy_;
  Device& device_;
  std::deque<std::vector<float>> floats_;
  std::deque<std::vector<int64_t>> integers_;
  StateDict state_;
};

}  // namespace shardkeep::train
