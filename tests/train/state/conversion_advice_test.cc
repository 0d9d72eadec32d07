#include "train/state/conversion_advice.h"

#include <gmock/gmock.h>

#include "ckpt/base/advice.h"
#include "ckpt/base/fail.h"

namespace shardkeep::train {
namespace {

std::string AdviceFor(const Remedy& remedy, bool takes_config = false,
                      const std::vector<OptionChange>& also = {}) {
  const std::vector<Remedy> adapted = ForTrainer({&remedy, 1}, takes_config, also);
  return adapted.empty() ? "none" : LibraryWording(adapted.at(0));
}

TEST(ConversionAdviceTest, OptionsThatOnlyTheConverterHasNeedAConversion) {
  EXPECT_EQ(AdviceFor({"To", {Set(Option::kExclude, {"a"}), Unset(Option::kMasterWeights)}}),
            LibraryWording({"To", {Set(Option::kExclude, {"a"})}, true}));
  const OptionChange names = Set(Option::kNaming, {"hf"});
  const std::string translates = LibraryWording({"To", {Set(Option::kRules), names}, true});
  EXPECT_EQ(AdviceFor({"To", {Set(Option::kRules)}}, true, {names}), translates);
  EXPECT_EQ(AdviceFor({"To", {Set(Option::kRules), names}}, true, {names}), translates);
}

TEST(ConversionAdviceTest, AConfigurationIsAdvisedOnlyWhereTheTrainerUsesIt) {
  const Remedy config = {"To", {Set(Option::kConfig)}};
  EXPECT_EQ(AdviceFor(config, true, {Set(Option::kNaming, {"hf"})}), LibraryWording(config));
  EXPECT_EQ(AdviceFor(config), "none");
}

TEST(ConversionAdviceTest, AdviceThatGivesNoTrainableModelIsLeftOut) {
  EXPECT_EQ(AdviceFor({"To", {Set(Option::kAllowIncomplete)}}), "none");
  EXPECT_EQ(AdviceFor({"To", {Set(Option::kFormat, {"hf"}), Set(Option::kExclude)}}), "none");
  EXPECT_EQ(AdviceFor({"To", {Unset(Option::kDType)}}), "none");
}

}  // namespace
}  // namespace shardkeep::train
