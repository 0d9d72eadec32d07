#include <gtest/gtest.h>

#include "tests/fuzz/targets.h"
#include "tests/support/files.h"

namespace shardkeep::fuzz {
namespace {

std::string FolderOf(std::string_view target) {
  return testing::DataPath("fuzz/" + std::string(target) + "/");
}

// If a target refused good input, the fuzzer would never get past its first lines.
TEST(FuzzReplayTest, EachTargetAcceptsAGoodInputAndRefusesNonsense) {
  for (const auto& [name, target] : Targets()) {
    EXPECT_NO_THROW(target(testing::Slurp(FolderOf(name) + "good"))) << name;
    EXPECT_FALSE(Accepts(target, "nonsense")) << name;
  }
}

TEST(FuzzReplayTest, KeptInputsAreAcceptedOrRefusedInGoodOrder) {
  for (const auto& [name, target] : Targets()) {
    for (const std::string& file : testing::NamesIn(FolderOf(name))) {
      const std::string input = testing::Slurp(FolderOf(name) + file);
      EXPECT_NO_THROW(Accepts(target, input)) << name << "/" << file;
      EXPECT_NO_THROW(Accepts(target, input.substr(0, input.size() / 2))) << name << "/" << file;
    }
  }
}

}  // namespace
}  // namespace shardkeep::fuzz
