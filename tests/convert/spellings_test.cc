// These tables test how sizes, dtypes, layouts and wrapped tensor names may be spelled.
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "convert/containers/tensor_names.h"
#include "convert/convert.h"
#include "convert/option_text.h"
#include "tests/support/matchers.h"
#include "tests/support/thread_ranks.h"

namespace shardkeep::testing {
namespace {

TEST(SpellingsTest, SizeIsDecimalOnlyWithAPlainB) {
  const std::vector<std::pair<std::string, int64_t>> cases = {
      {"1", 1},
      {"7b", 7},
      {"2KB", 2000},
      {"2K", 2048},
      {"2KiB", 2048},
      {"2ki", 2048},
      {"3.5KB", 3500},
      {" 256 MiB ", 268'435'456},
      {"1e3", 1000},
      {"2GB", 2'000'000'000},
      {"1.5G", 1'610'612'736},
      {"1tb", 1'000'000'000'000},
  };
  for (const auto& [text, bytes] : cases) EXPECT_EQ(ParseSize(text, "limit"), bytes) << text;
}

TEST(SpellingsTest, WhatIsNoSizeIsRefusedWithAnExample) {
  for (const char* text :
       {"", "lots", "0", "-1", "0.5", "5 parsecs", "2KBs", "MiB", "nan", "inf", "1e30"}) {
    EXPECT_TRUE(Says(ErrorOf([&] { ParseSize(text, "limit"); }), ErrorKind::kInvalidArgument,
                     {"limit", text, "256MiB"}));
  }
}

TEST(SpellingsTest, DTypeHasOurNameAndThoseOfPyTorchInAnyCase) {
  const std::vector<std::pair<DType, std::vector<std::string>>> cases = {
      {DType::kBF16, {"bf16", "BF16", "bfloat16"}},
      {DType::kF16, {"f16", "fp16", "Float16"}},
      {DType::kF32, {"f32", "FP32", "float32"}},
      {DType::kF64, {"f64", "fp64", "float64"}},
  };
  for (const auto& [dtype, texts] : cases) {
    for (const std::string& text : texts) EXPECT_EQ(ParseTargetDType(text, "type"), dtype) << text;
  }
  for (const char* text : {"", "bf17", "half"}) {
    EXPECT_TRUE(Says(ErrorOf([&] { ParseTargetDType(text, "type"); }), ErrorKind::kInvalidArgument,
                     {"type", text, "bf16"}));
  }
}

TEST(SpellingsTest, LayoutNamesItsAxesInAnyOrderAndCase) {
  const Layout layout = ParseLayout("dp=5, TP = 2,pp=3,ep=4,cp=6");
  EXPECT_EQ(std::tuple(layout.tp, layout.pp, layout.vpp, layout.ep, layout.dp, layout.cp),
            std::tuple(2, 3, 1, 4, 5, 6));
}

TEST(SpellingsTest, MalformedLayoutIsRefusedWithAnExample) {
  for (const char* text : {"", "2", "dp", "dp=0", "dp=-1", "dp=two", "dp=1.5", "xp=2", "dp=2,dp=2",
                           "dp=999999999999999999999999999999", "dp=2048,tp=1024"}) {
    EXPECT_TRUE(Says(ErrorOf([&] { ParseLayout(text); }), ErrorKind::kInvalidArgument,
                     {text, "tp=2,pp=2"}));
  }
}

TEST(SpellingsTest, WrappersOfPyTorchGoWhereverTheyAreWholeComponents) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"_orig_mod.head.weight", "head.weight"},
      {"model._orig_mod.w", "model.w"},
      {"module._forward_module.w", "module.w"},
      {"h.0._fsdp_wrapped_module._checkpoint_wrapped_module.w", "h.0.w"},
      {"my_orig_mod.w", "my_orig_mod.w"},
      {"a..b", "a..b"},
  };
  for (const auto& [name, plain] : cases) EXPECT_EQ(WithoutTorchWrappers(name), plain);
}

}  // namespace
}  // namespace shardkeep::testing
