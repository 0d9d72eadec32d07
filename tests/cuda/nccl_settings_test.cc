// These tests cover the settings of NCCL that training relies on, and what happens without them.
#include <unistd.h>

#include <cstdlib>
#include <map>
#include <string>
#include <vector>

#include <gmock/gmock.h>

#include "ckpt/dist/launcher.h"
#include "tests/cuda/gpus.h"
#include "tests/support/matchers.h"
#include "tests/support/thread_ranks.h"
#include "tests/train/loop/tiny_run.h"
#include "tests/train/ops/comparison.h"

namespace shardkeep::train {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using testing::Emulator;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::StartsWith;

// Leaves `variables` as the only ones of NCCL's in the environment.
void SetNcclVariables(const Environment& variables) {
  for (const auto& [name, value] : ProcessEnvironment()) {
    if (name.starts_with("NCCL_")) unsetenv(name.c_str());
  }
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
}

class EmulatorNcclSettingsTest : public testing::EmulatorTest {
 protected:
  void TearDown() override {
    EmulatorTest::TearDown();
    if (Emulator() != nullptr) SetNcclVariables({});
  }
};

struct NcclConduct {
  bool sums_repeat = false;     // Whether the same sum has the same bits each time.
  bool groups_overlap = false;  // Whether a group's call can end before another's earlier one.
  std::vector<std::string> notes;
};

// Runs two groups of three ranks in a program that starts with `variables` on `host`.
NcclConduct ConductWith(const Environment& variables, const emulator::Settings& host = {}) {
  SetNcclVariables(variables);
  Emulator()->Set(host);
  NcclConduct conduct;
  testing::RunRanks(3, [&](const Context& context, int rank) {
    const auto device = testing::OpenGpu({.ordinal = rank, .on_note = [&](const std::string& note) {
                                            conduct.notes.push_back(note);
                                          }});
    Bench bench(*device, DType::kF32);
    const auto first = device->Connect(*context.communicator, context.timeout);
    const auto second = device->Connect(*context.communicator, context.timeout);
    const Table terms = bench.Draw(1, 64, 1 + 0.37 * rank);
    const Operand x = bench.Place(terms);
    const Operand y = bench.Place(terms);
    const Operand z = bench.Place(terms);
    const Collectives::Ticket earlier = first->AllReduce(x);
    second->AllReduce(y);
    second->Await(second->AllReduce(z));
    const bool repeats = bench.Fetch(y).values == bench.Fetch(z).values;
    const bool is_pending = bench.Fetch(x).values == x.host.values;
    context.group().OnAll([] {});
    first->Await(earlier);
    EXPECT_NE(bench.Fetch(x).values, x.host.values);
    if (rank != 0) return;
    conduct.sums_repeat = repeats;
    conduct.groups_overlap = is_pending;
  });
  return conduct;
}

void ExpectDefaultConduct(const NcclConduct& conduct) {
  EXPECT_TRUE(conduct.sums_repeat);
  EXPECT_TRUE(conduct.groups_overlap);
  EXPECT_THAT(conduct.notes, IsEmpty());
}

void ExpectOneAtATime(const NcclConduct& conduct, const std::string& reason) {
  EXPECT_TRUE(conduct.sums_repeat);
  EXPECT_FALSE(conduct.groups_overlap);
  EXPECT_THAT(conduct.notes, ElementsAre(AllOf(HasSubstr("one at a time"), HasSubstr(reason))));
}

TEST_F(EmulatorNcclSettingsTest, ByDefaultGroupsOverlapAndSumsRepeat) {
  ExpectDefaultConduct(ConductWith({}));
  ExpectDefaultConduct(ConductWith({{"NCCL_NVLS_ENABLE", ""}, {"NCCL_LAUNCH_ORDER_IMPLICIT", ""}}));
}

TEST_F(EmulatorNcclSettingsTest, ConfigurationFileDoesNotUndoTheDefaults) {
  ExpectDefaultConduct(
      ConductWith({}, {.nccl_config_file = {{"NCCL_NVLS_ENABLE", "1"},
                                            {"NCCL_COLLNET_ENABLE", "1"},
                                            {"NCCL_LAUNCH_ORDER_IMPLICIT", "0"}}}));
}

TEST_F(EmulatorNcclSettingsTest, GroupsTakeTurnsUnlessNcclOrdersTheirLaunches) {
  ExpectOneAtATime(ConductWith({}, {.nccl_version = 22501}), "NCCL 2.26 or later");
  for (const char* value : {"0", "true"}) {
    ExpectOneAtATime(ConductWith({{"NCCL_LAUNCH_ORDER_IMPLICIT", value}}),
                     "NCCL_LAUNCH_ORDER_IMPLICIT is not 1");
  }
}

TEST_F(EmulatorNcclSettingsTest, PipelineWhoseGroupsTakeTurnsDoesNotDeadlock) {
  SetNcclVariables({{"NCCL_LAUNCH_ORDER_IMPLICIT", "0"}});
  const TinyRun run(TinyGpt2(2, 4));
  const TinyRun::Changes small = {"train.steps=2", "train.global_batch=4", "train.micro_batch=1",
                                  "data.seq_len=8", "data.validation_fraction=0.01"};
  const TinyRun::Changes on_gpus = {"train.device=cuda", "parallel.layout=pp=2,vpp=2"};
  // The tolerance allows for another order of additions in FP32.
  ExpectOnCurve(run.Train(4, "gpus", small + on_gpus), run.Train(1, "cpu", small), 1e-4);
  EXPECT_THAT(run.notes(), ::testing::Contains(HasSubstr("one at a time")).Times(1));
}

TEST_F(EmulatorNcclSettingsTest, NcclThatHasReadItsSettingsIsStillSafeAndReproducible) {
  ExpectOneAtATime(ConductWith({}, {.nccl_was_used_earlier = true,
                                    .nccl_config_file = {{"NCCL_COLLNET_ENABLE", "1"}}}),
                   "before the program starts");
  EXPECT_EQ(std::getenv("NCCL_LAUNCH_ORDER_IMPLICIT"), nullptr);
}

TEST_F(EmulatorNcclSettingsTest, UserWhoLetsSwitchesAddIsWarnedOnce) {
  const auto expect_warning = [](const NcclConduct& conduct, const std::string& variable) {
    EXPECT_FALSE(conduct.sums_repeat);
    EXPECT_THAT(
        conduct.notes,
        ::testing::Contains(AllOf(StartsWith("warning: "), HasSubstr(variable + "=0"))).Times(1));
  };
  expect_warning(ConductWith({{"NCCL_NVLS_ENABLE", "2"}}), "NCCL_NVLS_ENABLE");
  expect_warning(ConductWith({{"NCCL_COLLNET_ENABLE", "1"}}), "NCCL_COLLNET_ENABLE");
  expect_warning(ConductWith({{"NCCL_ALGO", "^Tree"}}, {.nccl_was_used_earlier = true}),
                 "NCCL_NVLS_ENABLE");
  expect_warning(ConductWith({{"NCCL_ENV_PLUGIN", "site"}}), "NCCL_NVLS_ENABLE");
}

TEST_F(EmulatorNcclSettingsTest, NonBlockingCommunicatorsAreRefused) {
  SetNcclVariables({{"NCCL_COMM_BLOCKING", "0"}});
  EXPECT_THAT(
      testing::ErrorOf([] {
        testing::OpenGpu({.nccl_for_one_rank = true})->Connect(SingleProcess(), Context().timeout);
      }),
      testing::IsError(ErrorKind::kDevice, "Set NCCL_COMM_BLOCKING=1"));
}

TEST_F(EmulatorNcclSettingsTest, DefaultsSpareTheArrayThatAnotherThreadMaySearch) {
  // After a setenv, the next one would resize or free this array.
  SetNcclVariables({{"NCCL_DEBUG", "WARN"}});
  char** const array = environ;
  std::vector<char*> entries = {array[0]};
  while (entries.back() != nullptr) entries.push_back(array[entries.size()]);
  testing::OpenGpu({.nccl_for_one_rank = true})->Connect(SingleProcess(), Context().timeout);
  EXPECT_EQ(std::vector(array, array + entries.size()), entries);
  EXPECT_STREQ(std::getenv("NCCL_NVLS_ENABLE"), "0");
  EXPECT_STREQ(std::getenv("NCCL_DEBUG"), "WARN");
}

}  // namespace
}  // namespace shardkeep::train
