// The live training state of one rank, and its mapping to and from a checkpoint.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "ckpt/context.h"
#include "ckpt/model/state_dict.h"
#include "train/config/config.h"
#include "train/loop/context_loader.h"
#include "train/loop/model_files.h"
#include "train/optim/distributed_adam.h"
#include "train/strategy/strategy.h"

namespace shardkeep::train {

// Holds one rank's part of everything in a run's checkpoint: the model, the optimizer, the step and
// the position in the data. The learning rate and all randomness follow from the configuration, the
// step and that position.
class Session {
 public:
  // Builds the model, the optimizer and the loader, but loads no state yet. `checkpoint`, which may
  // be null, gives the model's side files, and `resumes` says that it is a step of this run. The
  // session borrows `config`. All ranks must call this together.
  Session(const Config& config, const Source* checkpoint, bool resumes, const Context& context);

  // Throws Error (kInvalidArgument) unless the trainer saved `step`, from a model with weights of
  // these shapes. All ranks must call this together.
  void RequireResumable(const Source& step) const;

  // Loading takes three calls: Request returns the state to ask `source` for, Load fills that from
  // InPrecision(source), and Restore takes over its objects. The step and the position in the data
  // are requested only if `resumes` is set.
  StateDict Request(const Source& source, bool resumes) const;
  void Restore(const StateDict& loaded);

  // Returns the state to save. This call makes the host wait for the device, and for the weights of
  // the last update. All ranks must call this together.
  StateDict State() const;

  int64_t step() const { return step_; }
  int64_t BeginStep() { return ++step_; }
  int64_t seq_len() const { return seq_len_; }

  const Architecture& architecture() const { return *architecture_; }
  Device& device() const { return *device_; }
  Loader& loader() { return loader_; }
  const Loader& loader() const { return loader_; }
  ContextLoader batches() const {
    return {loader_, strategy_.topology().mesh(), architecture_->task().pad_id};
  }
  Strategy& strategy() { return strategy_; }
  const Strategy& strategy() const { return strategy_; }
  DistributedAdam& optimizer() { return optimizer_; }
  const DistributedAdam& optimizer() const { return optimizer_; }

 private:
  StateDict Tensors(bool with_moments) const;

  const Config& config_;
  Context context_;
  ModelFiles files_;
  std::unique_ptr<Architecture> architecture_;
  int64_t seq_len_;
  int64_t token_budget_;
  StrategyOptions options_;
  std::map<std::string, float> decay_;
  std::unique_ptr<Device> device_;
  Loader loader_;
  Strategy strategy_;
  DistributedAdam optimizer_;
  std::map<std::string, Value> file_objects_;
  int64_t step_ = 0;
};

}  // namespace shardkeep::train
