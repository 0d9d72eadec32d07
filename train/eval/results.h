// Collects the logits, loss and gradients of an evaluation, and writes them to a file.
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

// Checks that results may be written to `path`. Throws Error: kInvalidArgument if its extension
// names another format, and kAlreadyExists if it is `batch_path`, or exists and is neither an empty
// file nor an earlier result. All ranks must call this together.
void RequireRoomForResults(const std::string& path, const std::string& batch_path,
                           const Context& context);

// Keeps this rank's part of an evaluation's results on the host, with floats in F32. As a callback
// of the strategy, it receives the logits.
class Results final : public Callback {
 public:
  // `shape` is the shape of the whole logits. Each of `micro_batches` is this rank's shard of one
  // sample.
  Results(Dims shape, std::span<const MicroBatch> micro_batches, Strategy& strategy,
          Device& device);

  void OnOutput(int micro_batch, const Matrix& output) override;

  // Adds the gradients, divided by `divisor`. Call this after Strategy::Finish.
  void AddGrads(double divisor);
  void AddLoss(double loss);
  void AddIntegers(const std::string& name, const Dims& shape, std::vector<int64_t> values);

  // Writes all ranks' parts to `path` as one safetensors file. No rank needs memory for more than
  // its own part. All ranks must call this together.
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
