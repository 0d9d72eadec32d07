#include <gtest/gtest.h>

#include "tests/fuzz/targets.h"
#include "tests/support/files.h"

namespace shardkeep::fuzz {
namespace {

// Each once crashed, hung, leaked another exception than Error, or broke a target's own checks.
TEST(FuzzReplayTest, FindingsAreAcceptedOrRefusedInGoodOrder) {
  const std::string findings = testing::DataPath("fuzz-findings/");
  ASSERT_FALSE(testing::NamesIn(findings).empty());
  for (const std::string& target : testing::NamesIn(findings)) {
    for (const std::string& name : testing::NamesIn(findings + target)) {
      const std::string path = findings + target + "/" + name;
      EXPECT_NO_THROW(Accepts(Targets().at(target), testing::Slurp(path))) << path;
    }
  }
}

}  // namespace
}  // namespace shardkeep::fuzz
