#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/model/value.h"
#include "train/config/config.h"
#include "train/data/dataset.h"
#include "train/strategy/strategy.h"

namespace shardkeep::train {

// A run's samples. Its position is a count, so every layout sees the same global batches. The
// constructor and the methods that give micro-batches are collective.
class Loader {
 public:
  // `config` is borrowed. `options` lack only the path.
  Loader(const Config& config, DatasetOptions options, const Context& context);

  int64_t size() const { return training_->size(); }
  int64_t consumed() const { return consumed_; }
  int64_t validation_size() const { return validation_ ? validation_->size() : 0; }

  // Reading a batch does not consume it, so a saved position is never ahead of the training.
  std::vector<MicroBatch> NextGlobalBatch(const Topology& topology) const;
  void Consume() { consumed_ += config_.train.global_batch; }

  std::vector<MicroBatch> ValidationBatch(Range samples, const Topology& topology) const;

  // The position, and what decides the order of the samples.
  Value State() const;
  // Whatever of the latter has changed since gets a note.
  void Restore(const Value& state);

 private:
  std::vector<MicroBatch> Deal(Range samples, const Topology& topology,
                               const std::function<Sample(int64_t)>& read) const;

  const Config& config_;
  Context context_;
  int64_t seq_len_;
  std::shared_ptr<const Dataset> training_;
  std::shared_ptr<const Dataset> validation_;
  int64_t consumed_ = 0;
};

}  // namespace shardkeep::train
