// Tests streams that follow the files of their source, and what they need of readers and writers.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <filesystem>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include <fmt/core.h>
#include <gtest/gtest.h>

#include "ckpt/io/file_util.h"
#include "ckpt/io/segment_writer.h"
#include "ckpt/memory/run_map.h"
#include "ckpt/stream/stream.h"
#include "tests/support/files.h"
#include "tests/support/hooked_file_system.h"

namespace shardkeep::testing {
namespace {

// Tensors in memory that claim to lie in many files, cut at random.
class ScatteredSource final : public Source {
 public:
  static constexpr size_t kFiles = 300;

  explicit ScatteredSource(std::mt19937& rng) : Source(RandomContents(rng)) {
    for (const TensorInfo& tensor : tensors()) {
      std::string& bytes = bytes_.emplace_back(tensor.size_bytes(), '\0');
      std::ranges::generate(bytes, [&] { return static_cast<char>(rng()); });
      places_.push_back(RandomPlaces(WholeBox(tensor.shape), rng));
    }
  }

  const std::string& bytes(size_t tensor) const { return bytes_[tensor]; }
  std::vector<PiecePlace> PlacesOf(size_t tensor) const override { return places_[tensor]; }

 private:
  static Contents RandomContents(std::mt19937& rng) {
    Contents contents{.files = std::vector<StoredFile>(kFiles)};
    for (int i = 0; i < 6; ++i) {
      Dims shape(rng() % 4);
      for (int64_t& extent : shape) extent = rng() % (shape.size() == 3 ? 40 : 200);
      const DType dtype = std::array{DType::kU8, DType::kF32, DType::kF4}[rng() % 3];
      const bool fills_bytes = ElementCount(shape) % ElementsPerPack(dtype) == 0;
      contents.tensors.push_back({fmt::format("t{}", i), fills_bytes ? dtype : DType::kU8, shape});
    }
    return contents;
  }

  // Returns flat ranges of slices along one dimension, or nothing, as for a derived tensor.
  static std::vector<PiecePlace> RandomPlaces(const Box& whole, std::mt19937& rng) {
    std::vector<PiecePlace> places;
    if (whole.shape.empty() || ElementCount(whole.shape) == 0 || rng() % 8 == 0) return places;
    const size_t dim = rng() % whole.shape.size();
    const int64_t width = 1 + rng() % whole.shape[dim];
    const bool is_in_order = rng() % 2 == 0;
    for (Box slice = whole; slice.offset[dim] < whole.shape[dim]; slice.offset[dim] += width) {
      slice.shape[dim] = std::min(width, whole.shape[dim] - slice.offset[dim]);
      const int64_t count = ElementCount(slice.shape);
      for (int64_t at = 0, step = 1 + count / (1 + rng() % 20); at < count; at += step) {
        const size_t file = (is_in_order ? places.size() : rng()) % kFiles;
        for (const Box& box : FlatRangeBoxes(slice, {at, std::min(count, at + step)}))
          places.push_back({box, file});
      }
    }
    return places;
  }

  void DoRead(std::span<const TensorRead> reads, const ReadOptions&) const override {
    for (const auto& [tensor, piece] : reads) {
      const TensorInfo& info = tensors()[tensor];
      const Piece whole = DensePiece(WholeBox(info.shape), bytes_[tensor].data());
      CopyPiece(info.dtype, SubPiece(whole, info.dtype, piece.box), piece);
    }
  }

  void DoReadObject(size_t, int64_t, MutableByteSpan) const override {}

  mutable std::vector<std::string> bytes_;
  std::vector<std::vector<PiecePlace>> places_;
};

TEST(FileOrderTest, StreamFillsAFileWithEachByteOnceHoweverTheSourceIsCut) {
  const TempDir directory;
  HookedFileSystem fs;
  for (int seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    std::mt19937 rng(seed);
    const ScatteredSource source(rng);
    std::vector<StreamRequest> requests;
    std::vector<int64_t> offsets;
    std::string expected;
    for (size_t i = 0; i < source.tensors().size(); ++i) {
      requests.push_back(WholeTensor(source, i));
      offsets.push_back(std::ssize(expected));
      expected += source.bytes(i);
    }
    const auto order = static_cast<StreamOrder>(seed % 3);
    const StreamBudget budget{
        .threads = 3, .tile_bytes = 4 * kKiB, .window_bytes = (16 * kKiB) << rng() % 6};
    const std::string path = directory / std::to_string(seed);
    BufferPool buffers;
    SegmentWriter out(fs, path, std::ssize(expected), 4 * kDirectAlignment, buffers);
    out.LimitBuffers(1 + seed % 2);
    std::vector<std::atomic<int64_t>> done(requests.size());
    const auto write = [&](const StreamChunk& chunk) {
      const int64_t before = done[chunk.request].fetch_add(std::ssize(chunk.data));
      EXPECT_TRUE(order != StreamOrder::kWithinEach || before == chunk.position);
      out.Write(offsets[chunk.request] + chunk.position, chunk.data);
    };
    Stream(source, requests, budget, write, {.order = order});
    out.Finish();
    for (size_t i = 0; i < done.size(); ++i) ASSERT_EQ(done[i], std::ssize(source.bytes(i)));
    ASSERT_TRUE(ReadFile(fs, path, kGiB) == expected);
  }
}

class OneDescriptorTest : public ::testing::Test {
 protected:
  OneDescriptorTest() {
    std::iota(bytes.begin(), bytes.end(), 0);
    WriteFile(LocalFileSystem(), path, AsBytes(bytes));
    file = LocalFileSystem().OpenForRead(path);
  }

  bool ReadsRight(bool bypass_cache) const {
    return ReadRange(*file, {3, std::ssize(bytes)}, bypass_cache) == bytes.substr(3);
  }

  const TempDir directory;
  const std::string path = directory / "file";
  std::string bytes = std::string(kMiB + 5001, '\0');
  std::unique_ptr<ReadableFile> file;
};

TEST_F(OneDescriptorTest, BothKindsOfReadSeeTheOpenedFileAfterItIsReplaced) {
  ASSERT_TRUE(ReadsRight(true));
  std::filesystem::remove(path);
  WriteFile(LocalFileSystem(), path, AsBytes(std::string(bytes.size(), 'x')));
  EXPECT_TRUE(ReadsRight(false));
  EXPECT_TRUE(ReadsRight(true));
}

TEST_F(OneDescriptorTest, DirectReadInAForkedChildDoesNotBreakTheParentsReads) {
  const pid_t child = fork();
  if (child == 0) _exit(ReadsRight(true) ? 0 : 1);
  int status = 1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_TRUE(ReadsRight(false));
}

}  // namespace
}  // namespace shardkeep::testing
