// The interfaces that a model implements so that a Strategy can train it. docs/training.md says how
// to add a model.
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

// The settings of one pass over a batch. `dropout_key` is the random key of its dropout masks.
struct Pass {
  bool with_backward = false;
  bool with_dropout = false;
  uint64_t dropout_key = 0;
};

// One rank's part of a model. A chunk is a series of consecutive layers, and a pipeline stage has
// one or more chunks. The rank has its tensor-parallel share of the weights of each of its stage's
// chunks.
class Model {
 public:
  // A micro-batch on the device, in whatever form the model needs.
  struct Batch {
    virtual ~Batch() = default;
  };
  // The activations that a chunk's forward pass keeps for its backward pass.
  struct Tape {
    virtual ~Tape() = default;
  };
  using BeforeUse = std::function<void(std::span<Parameter* const>)>;
  using OnDone = std::function<void(const Parameter&)>;

  virtual ~Model() = default;

  // Returns this rank's parameters, in the order of the forward pass. They also say where the
  // weights lie in a checkpoint.
  virtual std::vector<Parameter*> parameters() = 0;

  // Uploads `micro_batches` to the device, and returns a Batch for each. They are this rank's
  // shards of all micro-batches that are to be in flight together.
  virtual std::vector<std::unique_ptr<Batch>> DataStep(
      std::span<const MicroBatch> micro_batches) = 0;

  // Returns a buffer of the right shape for what another stage sends as the input of `unit`.
  virtual Buffer NewInput(const Unit& unit, const Batch& batch) = 0;

  // Runs the forward pass of this stage's `chunk`, and returns its output. The model's first chunk
  // gets no `input`, and its last returns the model's output. Sets `tape` if `pass.with_backward`
  // is true. Weights may still be arriving from other ranks, so it must pass each parameter to
  // `before_use` before the first layer that reads it. Those of earlier chunks need no second call.
  virtual Buffer Forward(int chunk, const Batch& batch, const Pass& pass, Buffer input,
                         std::unique_ptr<Tape>& tape, const BeforeUse& before_use) = 0;

  // Adds two values to the F64 `totals`: this rank's share of the summed loss, and its share of the
  // count that the step's sum is to be divided by. If `pass.with_backward` is true, it also turns
  // `output` into the gradient of that sum.
  virtual void ReduceLoss(const Batch& batch, const Pass& pass, const Buffer& output,
                          const Matrix& totals) = 0;

  // Runs the backward pass of `chunk`. It adds to the parameters' gradients, and returns the
  // gradient of the chunk's input. It calls `on_done` for each parameter once the micro-batch has
  // nothing more to add to it.
  virtual Buffer Backward(int chunk, const Batch& batch, const Pass& pass, Tape& tape,
                          Buffer output_grad, const OnDone& on_done) = 0;

  // Returns this rank's part of `whole`, an array whose last dimension is the whole model's output.
  virtual Sharding ShardOutput(Sharding whole) const = 0;
};

struct ModelOptions {
  DType dtype = DType::kF32;
  int64_t max_length = 0;  // The most tokens in a sample.
  // If true, few activations are kept, and the backward pass computes the rest again.
  bool recompute = false;
};

// The description of a whole model, from which each rank builds its Model.
class Architecture {
 public:
  struct Limits {
    int64_t vocab_size = 0;
    int64_t context = 0;     // The sequence length that the model was made for.
    int64_t max_length = 0;  // The longest sequence that it can take.
  };

  virtual ~Architecture() = default;

  virtual const ModelSchema& schema() const = 0;
  virtual Limits limits() const = 0;
  virtual Task task() const = 0;

  // These return an empty string if `tp` tensor-parallel ranks, or `parts` pipeline chunks in all,
  // divide the model. Otherwise they return what is not divided, such as "the 12 heads".
  virtual std::string NotDividedByRanks(int64_t tp) const = 0;
  virtual std::string NotDividedByParts(int64_t parts) const = 0;

  // Returns this rank's part of the model, which borrows `topology`, `device`, `memory` and this
  // architecture. All ranks must call this together.
  virtual std::unique_ptr<Model> Build(const ModelOptions& options, Topology& topology,
                                       Device& device, Memory& memory) const = 0;
};

}  // namespace shardkeep::train
