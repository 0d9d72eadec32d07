// A training run as its user describes it. docs/training.md says what each key means.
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

struct DecayGroup {
  std::vector<std::string> names;  // fnmatch patterns.
  float weight_decay = 0;
};

struct Config {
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
    int64_t seq_len = 0;       // 0 chooses by the model.
    int64_t token_budget = 0;  // 0 is seq_len.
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

  Schedule schedule;  // A `decay_steps` of 0 means all steps.

  struct Parallel {
    std::string layout;
    bool sequence_parallel = false;
  } parallel;

  struct Checkpoint {
    std::string dir;
    int64_t every = 100;
    Retention retention;
    bool async = true;
    int64_t resume_step = 0;  // 0 is the newest.
  } checkpoint;

  Precision precision() const {
    return {model.dtype,
            model.dtype == DType::kF32 ? MasterWeights::kNone : optimizer.master_weights};
  }
};

// Collective. Reads a TOML file, with `changes` of the form KEY=VALUE. Paths are taken as relative
// to the file. Throws Error on all ranks, also if their configurations differ.
Config ReadConfig(const std::string& path, std::span<const std::string> changes,
                  const Context& context, const std::string& changes_origin = "changes");

// All that a file may have.
std::vector<std::string> ConfigKeys();

// "f32", "bf16", or another usual name for one of them. Throws Error, naming `origin`.
DType ParseModelDType(const std::string& text, const std::string& origin);

}  // namespace shardkeep::train
