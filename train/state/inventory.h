// What a model's training state holds, whatever the layout, and its names in a checkpoint.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/model/box.h"
#include "ckpt/model/dtype.h"

namespace shardkeep {
struct Rules;
}

namespace shardkeep::train {

inline constexpr std::string_view kWeightPrefix = "model.";
inline constexpr std::string_view kExpAvgPrefix = "optimizer.exp_avg.";
inline constexpr std::string_view kExpAvgSqPrefix = "optimizer.exp_avg_sq.";
inline constexpr std::string_view kMasterPrefix = "optimizer.master.";
inline constexpr std::string_view kRemainderPrefix = "optimizer.remainder.";
inline constexpr std::string_view kAdamStepObject = "optimizer.step";

struct WeightInfo {
  std::string name;  // As in transformers' named_parameters(): "transformer.wte.weight".
  Dims shape;
  // Fresh values are normally distributed, or all equal if `deviation` is 0.
  float mean = 0;
  float deviation = 0;
};

struct Inventory {
  const Rules* rules = nullptr;
  std::vector<WeightInfo> weights;
  // Second names, such as "lm_head.weight", and the weight that each stands for.
  std::map<std::string, std::string> tied;
  // fnmatch patterns for buffers that a checkpoint may hold, and that the model computes itself.
  std::vector<std::string> buffers;
};

// What is kept beside BF16 weights. F32 weights are their own masters.
enum class MasterWeights : uint8_t { kNone, kStored, kRemainders };

struct Precision {
  DType weights = DType::kF32;
  MasterWeights master = MasterWeights::kNone;
};

}  // namespace shardkeep::train
