// What a model's training state holds, whatever the layout, and its names in a checkpoint.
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
  std::string name;  // As in transformers' named_parameters(): "transformer.wte.weight".
  Dims shape;
  // Fresh values are normally distributed, or all equal if `deviation` is 0.
  float mean = 0;
  float deviation = 0;
};

// A tensor that is not trained, and goes from checkpoint to checkpoint in F32.
struct UntrainedTensor {
  std::string name;
  Dims shape;
  std::string pattern;  // For fnmatch: what another program's checkpoint may call it.
  std::vector<float> values;
  bool is_derived = false;  // The configuration gives its values, where a checkpoint lacks them.
};

struct ModelSchema {
  const Rules* rules = nullptr;
  std::vector<WeightInfo> weights;
  // Second names, such as "lm_head.weight", and the weight that each stands for.
  std::map<std::string, std::string> tied;
  // fnmatch patterns for buffers that a checkpoint may hold, and that the model computes itself.
  std::vector<std::string> buffers;
  std::vector<UntrainedTensor> untrained;  // `buffers` covers these too.
  // Tokenizer files by name, for a model whose vocabulary is fixed and that comes without them.
  std::map<std::string, std::string> files;
};

// What is kept beside BF16 weights. F32 weights are their own masters.
enum class MasterWeights : uint8_t { kNone, kStored, kRemainders };

struct Precision {
  DType weights = DType::kF32;
  MasterWeights master = MasterWeights::kNone;
};

}  // namespace shardkeep::train
