#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/dist/mesh.h"
#include "ckpt/model/value.h"
#include "train/config/config.h"
#include "train/data/dataset.h"
#include "train/data/packing.h"

namespace shardkeep::train {

struct GlobalBatch {
  Range samples;
  int64_t tokens = 0;                     // Of all ranks, sources included.
  int64_t cropped = 0;                    // Samples, likewise.
  std::vector<MicroBatch> micro_batches;  // This rank's.
};

// A run's samples, packed. Its position is a count, and packs depend on nothing but the samples, so
// every layout sees the same global batches. The constructor and the methods that give those are
// collective.
class Loader {
 public:
  // `config` is borrowed. `options` lack only the path. With a `token_budget`, each row of a batch
  // is a pack of as many samples as fit that.
  Loader(const Config& config, DatasetOptions options, int64_t token_budget,
         const Context& context);

  int64_t size() const { return training_->size(); }
  std::string noun() const { return training_->noun(); }
  int64_t consumed() const { return consumed_; }
  int64_t validation_size() const { return validation_ ? validation_->size() : 0; }
  int64_t token_budget() const { return token_budget_; }

  // Reading a batch does not consume it, so a saved position is never ahead of the training.
  GlobalBatch Next(const DeviceMesh& mesh) const;
  void Consume(const GlobalBatch& batch) { consumed_ = batch.samples.end; }

  // The same samples always have the same tokens hidden.
  GlobalBatch Validation(int64_t first_sample, const DeviceMesh& mesh) const;

  // The position, and what decides the order of the samples.
  Value State() const;
  // Whatever of the latter has changed since gets a note.
  void Restore(const Value& state);

 private:
  // The dataset has sample number n at index_of(n).
  GlobalBatch MakeBatch(const Dataset& dataset, Range available, uint64_t seed,
                        const std::function<int64_t(int64_t)>& index_of,
                        const DeviceMesh& mesh) const;

  const Config& config_;
  Context context_;
  int64_t seq_len_;
  int64_t token_budget_;
  std::string masking_;  // Empty if the task hides no tokens.
  std::shared_ptr<const Dataset> training_;
  std::shared_ptr<const Dataset> validation_;
  int64_t consumed_ = 0;
};

}  // namespace shardkeep::train
