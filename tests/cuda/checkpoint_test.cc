// These tests save from device memory, and load into it.
#include <algorithm>

#include <fmt/core.h>
#include <gmock/gmock.h>

#include "ckpt/device/device_memory.h"
#include "ckpt/device/device_piece.h"
#include "ckpt/digest/digest_term.h"
#include "ckpt/shardkeep.h"
#include "tests/cuda/gpus.h"
#include "tests/cuda/state_on_device.h"
#include "tests/support/files.h"
#include "tests/support/matchers.h"
#include "tests/support/random_tensors.h"
#include "tests/support/thread_ranks.h"
#include "train/device/bf16.h"

namespace shardkeep::testing {
namespace {

using CudaCheckpointTest = CudaTest;
using EmulatorCheckpointTest = EmulatorTest;

TestState WholeState(Random& random, const std::vector<TestTensor>& tensors, bool filled) {
  TestState state;
  for (const TestTensor& tensor : tensors)
    state.Add(random, tensor, {WholeBox(tensor.shape)}, filled);
  return state;
}

void ExpectStored(const std::string& path, const std::vector<TestTensor>& tensors) {
  const SourcePtr source = OpenCheckpoint(path);
  for (const TestTensor& tensor : tensors) {
    EXPECT_TRUE(ReadWhole(*source, tensor.name) == tensor.bytes) << tensor.name;
  }
}

void ExpectDeviceTerms(train::Device& device, const StateDict& host) {
  const StateOnDevice on_device(device, host);
  std::vector<DeviceDigest> boxes;
  std::vector<uint64_t> expected;
  for (const auto& [name, tensor] : host.tensors()) {
    for (size_t i = 0; i < tensor.pieces.size(); ++i) {
      boxes.push_back(DeviceDigestOf(tensor.info, on_device.dict.tensors().at(name).pieces[i]));
      expected.push_back(DigestTermOf(tensor.info, tensor.pieces[i]));
    }
  }
  std::vector<uint64_t> terms(boxes.size());
  device.memory()->OrderAfterCaller();
  device.memory()->StartDigests(boxes, terms)->Wait();
  EXPECT_EQ(terms, expected);
}

TEST_F(CudaCheckpointTest, DigestTermsEqualTheHostsForAnyBoxAndStrides) {
  const auto device = OpenGpu();
  for (int seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    if (Emulator() != nullptr) Emulator()->Set({.is_reversed = seed % 2 == 1});
    Random random(seed);
    const TestTensor tensor = RandomTensor(random, "t", 1500);
    TestState state;
    for (const auto& boxes : RandomCut(random, tensor)) state.Add(random, tensor, boxes, true);
    ExpectDeviceTerms(*device, state.dict);
  }
}

TEST_F(CudaCheckpointTest, DigestTermsHoldPastOneGridAndFarFromTheTensorsEnd) {
  const auto device = OpenGpu({.small_grids = true});
  Random random(1);
  std::string bytes = random.Bytes(4300 * kKiB);
  StateDict state;
  const auto add = [&](const Dims& shape, const Box& box) {
    state.AddPieces(fmt::format("t{}", state.tensors().size()), DType::kU8, shape,
                    {DensePiece(box, bytes.data())});
  };
  for (const int64_t size : {1L, 15L, 16L, 511L, 513L, 32 * kKiB + 16, std::ssize(bytes)}) {
    add({size}, WholeBox({size}));
  }
  add({1L << 20, 1L << 33}, {{5, 1L << 32}, {3, 40001}});
  ExpectDeviceTerms(*device, state);
}

// The ranks share one GPU, as a checkpoint needs no NCCL.
TEST_F(CudaCheckpointTest, AnyCutSavesInEveryWayAndLoadsAsAnyOther) {
  for (int seed = 0; seed < 20; ++seed) {
    SCOPED_TRACE(seed);
    if (Emulator() != nullptr) Emulator()->Set({.is_reversed = seed % 2 == 1});
    Random random(seed);
    const TempDir directory;
    const std::vector<TestTensor> tensors = {RandomTensor(random, "a", 700),
                                             RandomTensor(random, "b", 700),
                                             RandomTensor(random, "host", 100)};
    std::vector<TestState> saving = Distribute(random, tensors, 3, true);
    RunRanks(3, [&](const Context& context, int rank) {
      const auto device = OpenGpu();
      const int way = seed % 5;
      StateOnDevice on_device(*device, saving[rank].dict, {.is_snapshot = way == 4});
      if (way == 0) {
        Save(on_device.dict, directory.path(), context);
        return;
      }
      Saver saver(context);
      const SaveHandle handle = saver.SaveAsync(
          on_device.dict, directory.path(),
          {.background_copy = way == 2 || way == 3,
           .copy_at_once = [&](const std::string& name) { return way == 3 && name == "a"; }});
      handle.WaitUntilCopied();
      if (way != 4) on_device.Zero();
      handle.Wait();
    });
    ExpectStored(directory.path(), tensors);

    std::vector<TestState> loading = Distribute(random, tensors, 2, false);
    RunRanks(2, [&](const Context& context, int rank) {
      const auto device = OpenGpu();
      StateOnDevice on_device(*device, loading[rank].dict);
      Load(on_device.dict, directory.path(), context);
      on_device.CopyBack();
      EXPECT_TRUE(loading[rank].IsAsExpected());
    });
  }
}

// The state is larger than both staging buffers of a load, than a gather, and than many segments of
// a file.
TEST_F(CudaCheckpointTest, LargeStateStreamsThroughTheStagingBuffers) {
  const TempDir directory;
  const auto device = OpenGpu();
  Random random(3);
  const int64_t rows = 17;
  const int64_t width = kMiB + 16;
  std::string bytes = random.Bytes(130 * kMiB);
  const auto describe = [&](std::string& memory) {
    StateDict state;
    const int64_t rest = std::ssize(memory) - 2 * rows * width;
    state.Add(Whole("strided", {rows, width}), DType::kU8, memory.data(),
              {.strides = {width + 32, 1}});
    state.Add(Whole("dense", {rest + rows * width - 1024}), DType::kU8,
              &memory[rows * width + 1024]);
    state.Add(Whole("again", {rows * width}), DType::kU8, &memory[rows * width + 1024]);
    return state;
  };
  Save(StateOnDevice(*device, describe(bytes)).dict, directory / "device", {.threads = 2});
  Save(describe(bytes), directory / "host");
  EXPECT_THAT(
      Diff(*OpenCheckpoint(directory / "device"), *OpenCheckpoint(directory / "host")).differences,
      ::testing::IsEmpty());

  std::string loaded(bytes.size(), 0);
  StateOnDevice on_device(*device, describe(loaded));
  std::vector<int64_t> progress;
  Load(on_device.dict, directory / "host",
       {.progress = [&](int64_t done, int64_t total) { progress.push_back(total - done); }});
  on_device.CopyBack();
  Save(describe(loaded), directory / "loaded");
  EXPECT_THAT(
      Diff(*OpenCheckpoint(directory / "loaded"), *OpenCheckpoint(directory / "host")).differences,
      ::testing::IsEmpty());
  EXPECT_GT(progress.size(), 3);
  EXPECT_TRUE(std::ranges::is_sorted(progress, std::greater()));
  EXPECT_EQ(progress.back(), 0);
}

TEST_F(CudaCheckpointTest, LoadCastsOnTheWay) {
  const TempDir directory;
  const std::vector<float> values = {1, -2.5F, 0.1F};
  StateDict saved;
  saved.Add(Whole("w", {3}), DType::kF32, values.data());
  Save(saved, directory.path());
  std::vector<uint16_t> narrow(3);
  StateDict wanted;
  wanted.Add(Whole("w", {3}), DType::kBF16, narrow.data());
  const auto device = OpenGpu();
  StateOnDevice on_device(*device, wanted);
  Load(on_device.dict, directory.path(), {}, {.cast = true});
  on_device.CopyBack();
  EXPECT_THAT(narrow, ::testing::ElementsAre(0x3f80, 0xc020, train::RoundToBf16(0.1F)));
}

TEST_F(CudaCheckpointTest, ReplicasAreComparedWhereTheyLie) {
  const TempDir directory;
  Random random(5);
  const std::string bytes = random.Bytes(100 * kKiB);
  const auto save = [&](int changed_rank) {
    return TryRanks(3, [&](const Context& context, int rank) {
      std::string mine = bytes;
      if (rank == changed_rank) mine[70'001] ^= 1;
      StateDict state;
      state.Add(Whole("w", {std::ssize(mine)}), DType::kU8, mine.data());
      const auto device = OpenGpu();
      Save(StateOnDevice(*device, state).dict, directory / std::to_string(changed_rank), context);
    });
  };
  if (Emulator() != nullptr) Emulator()->TakeBytesToHost();
  EXPECT_FALSE(save(-1));
  if (Emulator() != nullptr) {
    EXPECT_EQ(Emulator()->TakeBytesToHost(), std::ssize(bytes) + 3 * 8) << "one copy, three terms";
  }
  for (const int rank : {0, 1, 2}) {
    EXPECT_THAT(save(rank).value(),
                IsError(ErrorKind::kInvalidArgument, "'w' has replicas that differ"));
  }
}

TEST_F(CudaCheckpointTest, TensorMayLiePartlyOnTheDeviceAndPartlyOnTheHost) {
  const TempDir directory;
  const auto device = OpenGpu();
  const auto with_halves = [&](std::string& bytes, int on_host, const auto& use) {
    const auto half = [](int number) {
      return Narrow(Whole("a", {8}), 0, 4 * number, 4 * number + 4);
    };
    StateDict other;
    other.Add(half(1 - on_host), DType::kU8, &bytes[on_host == 0 ? 4 : 0]);
    StateOnDevice on_device(*device, other);
    on_device.dict.Add(half(on_host), DType::kU8, &bytes[on_host == 0 ? 0 : 4]);
    use(on_device.dict);
    on_device.CopyBack();
  };
  std::string saved = "abcdefgh";
  with_halves(saved, 0,
              [&](StateDict& state) { Saver().SaveAsync(state, directory.path()).Wait(); });
  std::string loaded(8, '-');
  with_halves(loaded, 1, [&](StateDict& state) { Load(state, directory.path()); });
  EXPECT_EQ(loaded, "abcdefgh");
}

TEST_F(CudaCheckpointTest, StateRefusesASecondDevice) {
  char byte = 0;
  const auto first = OpenCudaMemory(0);
  StateDict state;
  state.Add(Narrow(Whole("a", {2}), 0, 0, 1), DType::kU8, &byte, {.device = first});
  EXPECT_THAT(
      ErrorOf([&] { state.Add(Whole("b", {}), DType::kU8, &byte, {.device = OpenCudaMemory(0)}); }),
      IsError(ErrorKind::kInvalidArgument, "one device"));
  EXPECT_THAT(ErrorOf([] { OpenCudaMemory(99); }),
              IsError(ErrorKind::kInvalidArgument, "no GPU 99"));
}

TEST_F(EmulatorCheckpointTest, BitThatFlipsOnTheBusFailsTheSaveAndKeepsTheOldOne) {
  const TempDir directory;
  Random random(7);
  const std::vector<TestTensor> tensors = {MakeTensor(random, "w", DType::kF32, {40, 50})};
  const TestState state = WholeState(random, tensors, true);
  const auto device = OpenGpu();
  const StateOnDevice on_device(*device, state.dict);
  Saver saver;
  saver.Save(on_device.dict, directory.path());
  Emulator()->Set({.large_downloads_flip_a_bit = true});
  const auto complains = IsError(ErrorKind::kDevice, "are not those on the device");
  EXPECT_THAT(ErrorOf([&] { saver.Save(on_device.dict, directory.path(), {.overwrite = true}); }),
              complains);
  for (const AsyncSaveOptions& options : {AsyncSaveOptions{true},
                                          {true, true},
                                          {true, true, [](const std::string&) { return true; }}}) {
    EXPECT_THAT(ErrorOf([&] { saver.SaveAsync(on_device.dict, directory.path(), options).Wait(); }),
                complains);
  }
  ExpectStored(directory.path(), tensors);
}

TEST_F(EmulatorCheckpointTest, SnapshotThatCannotBePinnedSaysWhatToDo) {
  Random random(7);
  const TestState state = WholeState(random, {MakeTensor(random, "w", DType::kF32, {900})}, true);
  const auto device = OpenGpu();
  const StateOnDevice on_device(*device, state.dict);
  Emulator()->Set({.largest_allocation = 1000});
  EXPECT_THAT(ErrorOf([&] { Saver().Prepare(on_device.dict); }),
              IsError(ErrorKind::kDevice, "blocking save"));
}

}  // namespace
}  // namespace shardkeep::testing
