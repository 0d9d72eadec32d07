// The configuration of a training run, as its user writes it in a TOML file. docs/training.md says
// what each key means.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/prune.h"
#include "train/device/ops.h"
#include "train/optim/schedule.h"
#include "train/state/model_schema.h"

namespace shardkeep::train {

// One entry of `optimizer.groups`: the weight decay of the weights whose names match.
struct DecayGroup {
  std::vector<std::string> names;  // The fnmatch patterns for the weights' names.
  float weight_decay = 0;
};

// The values of all keys. Each nested struct is one section of the file.
struct Config {
  // The path of the file, which messages name.
  std::string origin = "the configuration";

  struct Model {
    std::string from;
    std::string config;
    DType dtype = DType::kF32;
    std::optional<float> dropout;
    bool recompute = false;
  } model;

  struct Data {
    std::string path;
    int64_t seq_len = 0;       // The tokens in a sample, or 0 to let the model decide.
    int64_t token_budget = 0;  // The most tokens in a pack, or 0 for `seq_len`.
    std::optional<double> mask_rate;
    std::optional<double> mean_span;
    std::string tokenizer;
    bool shuffle = true;
    std::string validation_path;
    double validation_fraction = 0;
  } data;

  struct Train {
    int64_t steps = 0;
    int64_t global_batch = 8;
    int64_t micro_batch = 1;
    int64_t seed = 1;
    std::string device = "auto";
    bool tf32 = false;
    int64_t stop_after = 0;
    int64_t log_every = 1;
    bool tensorboard = true;
    int64_t validate_every = 0;
    int64_t validation_samples = 0;
  } train;

  struct Optimizer {
    AdamOptions adam;
    float weight_decay = 0;
    std::vector<DecayGroup> groups;
    MasterWeights master_weights = MasterWeights::kRemainders;
    std::optional<bool> fp32_grads;
    int64_t bucket_bytes = 100 * kMiB;
    int64_t distributed_size = 0;
    bool overlap = true;
    bool load_state = true;
  } optimizer;

  // The learning rate's schedule. A `decay_steps` of 0 means all steps of the run.
  Schedule schedule;

  struct Parallel {
    std::string layout;
    bool sequence_parallel = false;
  } parallel;

  struct Checkpoint {
    std::string dir;
    int64_t every = 100;
    Retention retention;
    bool async = true;
    int64_t resume_step = 0;  // The step to resume, or 0 for the newest.
  } checkpoint;

  Precision precision() const {
    return {model.dtype,
            model.dtype == DType::kF32 ? MasterWeights::kNone : optimizer.master_weights};
  }
};

// Reads the TOML file at `path`, and applies `changes`, each of the form KEY=VALUE. Relative paths
// in either start from the file's directory. Messages say that a changed value comes from
// `changes_origin`, such as a front end's flag. All ranks must call this together. Throws the same
// Error on all ranks if a key or a value is wrong, or if their configurations differ.
Config ReadConfig(const std::string& path, std::span<const std::string> changes,
                  const Context& context, const std::string& changes_origin = "changes");

// Returns every key that a configuration file may have, such as "optimizer.lr".
std::vector<std::string> ConfigKeys();

// Returns the dtype that `text` names: "f32", "bf16", or another usual name for one of them. Throws
// Error, naming `origin`, for any other text.
DType ParseModelDType(const std::string& text, const std::string& origin);

}  // namespace shardkeep::train
