// The GPUs that tests run on. SHARDKEEP_TEST_DEVICE says which: "gpu" for real ones, "emulated" for
// those of the emulated plug-in beside the program, or nothing for the CPU alone.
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

// Null on real GPUs.
emulator::Control* Emulator();

// Why a test that needs so many cannot run, or empty.
std::string LackOfGpus(int count);

std::unique_ptr<train::Device> OpenGpu(const CudaSettings& settings = {});

// Needs a GPU, and fails if a call has broken a stand-in's contract.
class CudaTest : public ::testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;
};

// For what only the emulator can show or make happen. These tests have no `gpu` twin.
class EmulatorTest : public CudaTest {
 protected:
  void SetUp() override;
};

}  // namespace shardkeep::testing

#define SHARDKEEP_NEEDS_GPUS(count)                                                    \
  if (const std::string lack = ::shardkeep::testing::LackOfGpus(count); !lack.empty()) \
  GTEST_SKIP() << lack
