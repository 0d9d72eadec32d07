#include "tests/cuda/gpus.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <stdexcept>

#include <fmt/core.h>

#include "ckpt/base/error.h"

namespace shardkeep::testing {
namespace {

std::string TestDevice() {
  const char* device = std::getenv("SHARDKEEP_TEST_DEVICE");
  return device != nullptr ? device : "";
}

emulator::Control* LoadEmulator() {
  const std::string path = BesideProgram("libshardkeep_cuda_emulated.so");
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw std::runtime_error(dlerror());
  setenv(kCudaPluginVariable, path.c_str(), 1);
  return reinterpret_cast<emulator::Control* (*)()>(dlsym(library, emulator::kControlSymbol))();
}

}  // namespace

std::string BesideProgram(const std::string& relative_path) {
  return (std::filesystem::read_symlink("/proc/self/exe").parent_path() / relative_path)
      .lexically_normal();
}

bool TestsCuda() { return !TestDevice().empty(); }

emulator::Control* Emulator() {
  static emulator::Control* const control = TestDevice() == "emulated" ? LoadEmulator() : nullptr;
  return control;
}

std::string LackOfGpus(int count) {
  if (!TestsCuda()) return "SHARDKEEP_TEST_DEVICE is neither 'gpu' nor 'emulated'";
  Emulator();
  try {
    const int found = static_cast<int>(LoadCudaPlugin().ListGpus().size());
    if (found >= count) return "";
    // The runner of scripts/gpu-check tells this skip from that of a machine without a GPU.
    ::testing::Test::RecordProperty("needs_more_gpus", count);
    return fmt::format("this needs {} GPUs, and there are {}", count, found);
  } catch (const Error& error) {
    if (Emulator() != nullptr) throw;
    return error.what();
  }
}

std::unique_ptr<train::Device> OpenGpu(const CudaSettings& settings) {
  return LoadCudaPlugin().OpenDevice(settings);
}

void CudaTest::SetUp() { SHARDKEEP_NEEDS_GPUS(1); }

void CudaTest::TearDown() {
  if (Emulator() == nullptr) return;
  Emulator()->Set({});
  EXPECT_TRUE(Emulator()->AwaitEndOfNccl()) << "a communicator was neither destroyed nor aborted";
  EXPECT_EQ(Emulator()->TakeViolations(), std::vector<std::string>());
}

void EmulatorTest::SetUp() {
  if (Emulator() == nullptr) GTEST_SKIP() << "SHARDKEEP_TEST_DEVICE is not 'emulated'";
}

}  // namespace shardkeep::testing
