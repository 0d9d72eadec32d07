// Describes the tensors in a model's training state, independently of the parallel layout, and
// their names in a checkpoint.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/model/box.h"
#include "ckpt/model/dtype.h"
#include "convert/model/slots.h"

namespace shardkeep {
struct Rules;
}

namespace shardkeep::train {

inline constexpr std::string_view kWeightPrefix = TrainingPrefix(Slot::kWeight);
inline constexpr std::string_view kExpAvgPrefix = TrainingPrefix(Slot::kExpAvg);
inline constexpr std::string_view kExpAvgSqPrefix = TrainingPrefix(Slot::kExpAvgSq);
inline constexpr std::string_view kMasterPrefix = TrainingPrefix(Slot::kMaster);
inline constexpr std::string_view kRemainderPrefix = "optimizer.remainder.";
inline constexpr std::string_view kAdamStepObject = "optimizer.step";

struct WeightInfo {
  // The name in transformers' named_parameters(), such as "transformer.wte.weight".
  std::string name;
  Dims shape;
  // Fresh values are normally distributed with this mean and deviation, or all equal if `deviation`
  // is 0.
  float mean = 0;
  float deviation = 0;
};

// A tensor that is not trained, and is copied from checkpoint to checkpoint in F32.
struct UntrainedTensor {
  std::string name;
  Dims shape;
  std::string pattern;  // An fnmatch pattern for what another program's checkpoint may call it.
  std::vector<float> values;
  // If true, the configuration gives its values where a checkpoint lacks them.
  bool is_derived = false;
};

// The names and shapes of all that a whole model stores. `rules` is its architecture's rule file.
struct ModelSchema {
  const Rules* rules = nullptr;
  std::vector<WeightInfo> weights;
  // A map from each tied name, such as "lm_head.weight", to the weight that it is an alias of.
  std::map<std::string, std::string> tied;
  // The fnmatch patterns for buffers that a checkpoint may hold, and that are not loaded as
  // weights.
  std::vector<std::string> buffers;
  std::vector<UntrainedTensor> untrained;  // The untrained tensors, which `buffers` must match too.
  // The contents of tokenizer files by their names, for a model whose vocabulary is fixed and that
  // may come without them.
  std::map<std::string, std::string> files;
};

// What the optimizer keeps beside BF16 weights: nothing, F32 master weights, or the 16-bit
// remainders that complete the weights to F32. F32 weights are their own master weights.
enum class MasterWeights : uint8_t { kNone, kStored, kRemainders };

struct Precision {
  DType weights = DType::kF32;
  MasterWeights master = MasterWeights::kNone;
};

}  // namespace shardkeep::train
