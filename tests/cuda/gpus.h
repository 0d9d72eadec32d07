// Opens the GPUs that tests run on. SHARDKEEP_TEST_DEVICE says which: "gpu" for real ones,
// "emulated" for those of the emulated plug-in beside the program, or nothing for the CPU alone.
#pragma once

#include <memory>
#include <string>

#include <gtest/gtest.h>

#include "ckpt/device/cuda_plugin.h"
#include "tests/cuda/emulator/control.h"
#include "train/device/device.h"

namespace shardkeep::testing {

std::string BesideProgram(const std::string& relative_path);

bool TestsCuda();

// Returns the control of the emulated plug-in, or null on real GPUs.
emulator::Control* Emulator();

// Returns why a test that needs `count` GPUs cannot run, or an empty string if it can.
std::string LackOfGpus(int count);

std::unique_ptr<train::Device> OpenGpu(const CudaSettings& settings = {});

// A fixture for tests that need a GPU. It fails a test in which a call has broken the contract of
// an emulated library.
class CudaTest : public ::testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;
};

// A fixture for what only the emulator can show or make happen. These tests do not run on real
// GPUs.
class EmulatorTest : public CudaTest {
 protected:
  void SetUp() override;
};

}  // namespace shardkeep::testing

#define SHARDKEEP_NEEDS_GPUS(count)                                                    \
  if (const std::string lack = ::shardkeep::testing::LackOfGpus(count); !lack.empty()) \
  GTEST_SKIP() << lack
