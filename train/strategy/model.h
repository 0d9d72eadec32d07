// What a strategy needs of a model. docs/training.md says how to add one.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "train/data/packing.h"
#include "train/device/memory.h"
#include "train/optim/parameter.h"
#include "train/state/model_schema.h"
#include "train/strategy/pipeline_schedule.h"
#include "train/strategy/topology.h"

namespace shardkeep::train {

struct Pass {
  bool with_backward = false;
  bool with_dropout = false;
  uint64_t dropout_key = 0;
};

// One rank's part of a model: its share of the weights of each of its stage's chunks.
class Model {
 public:
  // A micro-batch on the device.
  struct Batch {
    virtual ~Batch() = default;
  };
  // What a forward pass leaves for the backward pass.
  struct Tape {
    virtual ~Tape() = default;
  };
  using OnDone = std::function<void(const Parameter&)>;

  virtual ~Model() = default;

  // In the order of the forward pass. They also say where the weights lie in a checkpoint.
  virtual std::vector<Parameter*> parameters() = 0;

  // For all micro-batches that are to be in flight together. They are this rank's shards.
  virtual std::vector<std::unique_ptr<Batch>> DataStep(
      std::span<const MicroBatch> micro_batches) = 0;

  // Room for what another stage sends as the input of `unit`.
  virtual Buffer NewInput(const Unit& unit, const Batch& batch) = 0;

  // The model's first chunk gets no input, and its last gives the output. Sets `tape` if the pass
  // has a backward half.
  virtual Buffer Forward(int chunk, const Batch& batch, const Pass& pass, Buffer input,
                         std::unique_ptr<Tape>& tape) = 0;

  // Adds to the two F64 `totals` this rank's share of the summed loss, and of the number that the
  // step's sum is to be divided by. For a backward pass, turns `output` into the sum's gradient.
  virtual void ReduceLoss(const Batch& batch, const Pass& pass, const Buffer& output,
                          const Matrix& totals) = 0;

  // Adds to the parameters' gradients, and returns that of the input. Calls `on_done` for each
  // parameter once the micro-batch has nothing more to add to it.
  virtual Buffer Backward(int chunk, const Batch& batch, const Pass& pass, Tape& tape,
                          Buffer output_grad, const OnDone& on_done) = 0;

  // This rank's part of an array whose last dimension is the whole model's output.
  virtual Sharding ShardOutput(Sharding whole) const = 0;
};

struct ModelOptions {
  DType dtype = DType::kF32;
  int64_t max_length = 0;  // Of a sample.
  bool recompute = false;  // Keep few activations, and compute the rest again for backward.
};

// A model before it is given to ranks.
class Architecture {
 public:
  struct Limits {
    int64_t vocab_size = 0;
    int64_t context = 0;     // The length that it was made for.
    int64_t max_length = 0;  // The most that it can take.
  };

  virtual ~Architecture() = default;

  virtual const ModelSchema& schema() const = 0;
  virtual Limits limits() const = 0;
  virtual Task task() const = 0;

  // Empty if so many ranks, or parts of a pipeline, divide the model. Otherwise what they do not
  // divide, such as "the 12 heads".
  virtual std::string NotDividedByRanks(int64_t tp) const = 0;
  virtual std::string NotDividedByParts(int64_t parts) const = 0;

  // Collective. The model borrows all that it is given, and this architecture.
  virtual std::unique_ptr<Model> Build(const ModelOptions& options, Topology& topology,
                                       Device& device, Memory& memory) const = 0;
};

}  // namespace shardkeep::train
