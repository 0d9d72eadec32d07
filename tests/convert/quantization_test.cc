#include "convert/model/quantization.h"

#include <algorithm>
#include <string>
#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace shardkeep {
namespace {

// Returns one line for each quantized weight: its name, its codes, and then the tensors that belong
// to it, such as scales. A star marks codes that are packed in floats.
std::vector<std::string> QuantizedIn(std::vector<TensorInfo> tensors) {
  std::ranges::sort(tensors, {}, &TensorInfo::name);
  std::vector<std::string> lines;
  for (const QuantizedWeight& weight : FindQuantizedWeights(tensors)) {
    std::string line = weight.name + " = " + tensors[weight.codes].name;
    if (weight.is_packed_in_floats) line += "*";
    for (const size_t auxiliary : weight.auxiliaries) line += " " + tensors[auxiliary].name;
    lines.push_back(line);
  }
  return lines;
}

TEST(QuantizationTest, KnowsTheLayoutsOfCommonLibraries) {
  using enum DType;
  const std::vector<std::pair<std::vector<TensorInfo>, std::string>> cases = {
      {{{"fc.qweight", kI32, {2, 16}},
        {"fc.qzeros", kI32, {1, 2}},
        {"fc.scales", kF16, {1, 16}},
        {"fc.g_idx", kI32, {16}},
        {"fc.bias", kF16, {16}}},
       "fc.weight = fc.qweight fc.g_idx fc.qzeros fc.scales"},
      {{{"fc.weight", kU8, {128, 1}},
        {"fc.weight.absmax", kU8, {4}},
        {"fc.weight.nested_absmax", kF32, {1}},
        {"fc.weight.quant_map", kF32, {16}}},
       "fc.weight = fc.weight fc.weight.absmax fc.weight.nested_absmax fc.weight.quant_map"},
      {{{"fc.weight", kBF16, {64, 1}},
        {"fc.weight.absmax", kF32, {4}},
        {"fc.weight.quant_state.bitsandbytes__fp4", kU8, {70}}},
       "fc.weight = fc.weight* fc.weight.absmax fc.weight.quant_state.bitsandbytes__fp4"},
      {{{"fc.weight", kI8, {8, 8}}, {"fc.SCB", kF32, {8}}, {"fc.weight_format", kU8, {}}},
       "fc.weight = fc.weight fc.SCB fc.weight_format"},
      {{{"fc.weight_packed", kI32, {8, 1}},
        {"fc.weight_scale", kBF16, {8, 1}},
        {"fc.weight_shape", kI64, {2}}},
       "fc.weight = fc.weight_packed fc.weight_scale fc.weight_shape"},
      {{{"fc.weight", kU8, {8, 8}},
        {"fc.weight_scale", kF8E4M3, {8, 1}},
        {"fc.input_scale", kF32, {}}},
       "fc.weight = fc.weight fc.input_scale fc.weight_scale"},
      {{{"fc.weight", kF8E4M3, {8, 8}}}, "fc.weight = fc.weight"},
      {{{"fc._weight_qdata", kI8, {8, 8}}, {"fc._weight_scale", kF32, {8}}},
       "fc.weight = fc._weight_qdata fc._weight_scale"},
      {{{"fc.W_q", kF16, {4, 4}}, {"fc.nbits", kI32, {}}, {"fc.scale", kF16, {4, 1}}},
       "fc.weight = fc.W_q* fc.nbits fc.scale"},
      {{{"fc.weight._data._data", kU8, {4, 8}},
        {"fc.weight._scale", kF16, {8, 1}},
        {"fc.output_scale", kF16, {}}},
       "fc.weight = fc.weight._data._data fc.output_scale fc.weight._scale"},
      {{{"fc.weight", kU32, {8, 1}}, {"fc.scales", kF16, {8, 1}}, {"fc.biases", kF16, {8, 1}}},
       "fc.weight = fc.weight fc.biases fc.scales"},
      {{{"fc.table", kI8, {8, 4}}, {"fc.gain", kF32, {8}}}, "fc.weight = fc.table fc.gain"},
  };
  for (const auto& [tensors, expected] : cases)
    EXPECT_THAT(QuantizedIn(tensors), ::testing::ElementsAre(expected));
}

TEST(QuantizationTest, GivesEachWeightOfAModuleItsOwnScales) {
  EXPECT_THAT(
      QuantizedIn({{"e.down_blocks", DType::kU8, {2, 8, 1, 16}},
                   {"e.down_scales", DType::kU8, {2, 8, 1}},
                   {"e.down_bias", DType::kBF16, {2, 8}},
                   {"e.up", DType::kF8E4M3, {2, 8, 8}},
                   {"e.up_scale_inv", DType::kF32, {2, 1, 1}}}),
      ::testing::ElementsAre("e.down = e.down_blocks e.down_scales", "e.up = e.up e.up_scale_inv"));
}

TEST(QuantizationTest, IntegerBuffersAreNoSign) {
  using enum DType;
  EXPECT_THAT(QuantizedIn({{"embeddings.position_ids", kI32, {1, 64}},
                           {"embeddings.scale", kF32, {}},
                           {"norm.num_batches_tracked", kI64, {}},
                           {"norm.running_var", kF32, {8}},
                           {"attn.bias", kU8, {1, 1, 8, 8}},
                           {"attn.masked_bias", kF32, {}},
                           {"attn.W_q", kF32, {8, 8}},
                           {"attn.scale", kF32, {}},
                           {"swin.relative_coords", kI64, {4, 4}},
                           {"swin.logit_scale", kF32, {2, 1, 1}},
                           {"pruned.weight_orig", kF32, {8, 8}},
                           {"pruned.weight_mask", kU8, {8, 8}},
                           {"router.weight", kF32, {4, 8}},
                           {"router.tid2eid", kI32, {64, 2}},
                           {"router.scale", kF32, {4}},
                           {"rng_state", kU8, {5056}},
                           {"loss_scale", kF32, {}}}),
              ::testing::IsEmpty());
}

}  // namespace
}  // namespace shardkeep
