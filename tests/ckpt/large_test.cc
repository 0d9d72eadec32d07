// These tests cover sizes past 32 bits. Each needs about 4.3 GB of memory and of disk.
#include <sys/resource.h>

#include <algorithm>
#include <filesystem>

#include "ckpt/digest/crc64.h"
#include "ckpt/memory/buffer_pool.h"
#include "ckpt/shardkeep.h"
#include "convert/convert.h"
#include "tests/support/files.h"
#include "tests/support/matchers.h"
#include "tests/support/random_tensors.h"

namespace shardkeep::testing {
namespace {

constexpr int64_t kTwo31 = int64_t{1} << 31;
constexpr int64_t kTwo32 = int64_t{1} << 32;

// Gives every word of `bytes` its own position as its value, so that nothing can move unnoticed.
void Number(MutableByteSpan bytes) {
  for (uint64_t at = 0; at + 8 <= bytes.size(); at += 8) std::memcpy(&bytes[at], &at, 8);
}

bool IsNumbered(ByteSpan bytes, uint64_t start = 0) {
  for (uint64_t at = 0; at + 8 <= bytes.size(); at += 8) {
    if (LoadScalar<uint64_t>(&bytes[at]) != start + at) return false;
  }
  return true;
}

int64_t PeakResidentBytes() {
  rusage usage = {};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss * kKiB;
}

TEST(LargeTest, TensorOfMoreThan2To31ElementsSurvivesASnapshot) {
  constexpr int64_t kSize = kTwo31 + 8;
  const TempDir dir;
  const AlignedBuffer buffer(kSize);
  const MutableByteSpan memory(buffer.data(), kSize);
  Number(memory);
  StateDict state;
  state.Add(Whole("huge", {kSize}), DType::kU8, memory.data());
  Saver saver;
  saver.SaveAsync(state, dir.path());
  std::memset(memory.data(), 0xFF, memory.size());
  saver.Wait();
  Load(state, dir.path());
  EXPECT_TRUE(IsNumbered(memory));
}

TEST(LargeTest, TensorOfMoreThan2To32ElementsSurvives) {
  constexpr int64_t kSize = kTwo32 + 8;
  const TempDir dir;
  const AlignedBuffer buffer(kSize);
  const MutableByteSpan memory(buffer.data(), kSize);
  Number(memory);
  std::string small = "after 4 GiB";
  StateDict state;
  state.Add(Whole("huge", {kSize}), DType::kU8, memory.data());
  state.Add(Whole("small", {std::ssize(small)}), DType::kU8, small.data());
  const int64_t peak_before = PeakResidentBytes();
  Save(state, dir.path());
  EXPECT_LT(PeakResidentBytes() - peak_before, 128 * kMiB);
  EXPECT_GT(std::filesystem::file_size(ShardsIn(dir.path()).at(0)), kTwo32);

  const SourcePtr source = OpenCheckpoint(dir.path());
  EXPECT_EQ(source->tensors()[0].digest, Crc64(memory));
  EXPECT_TRUE(Verify(*source).ok());
  for (const int64_t boundary : {kTwo31, kTwo32}) {
    std::string slice(16, '?');
    const TensorRead read{0, DensePiece({{boundary - 8}, {16}}, slice.data())};
    source->Read({&read, 1});
    EXPECT_TRUE(IsNumbered(AsBytes(slice), boundary - 8));
  }
  std::memset(memory.data(), 0xFF, memory.size());
  std::ranges::fill(small, '?');
  Load(state, *source);
  EXPECT_TRUE(IsNumbered(memory));
  EXPECT_EQ(small, "after 4 GiB");
}

TEST(LargeTest, BytesObjectOfMoreThan4GiBSurvives) {
  const TempDir dir;
  StateDict state;
  {
    std::string bytes(kTwo32 + 1, '!');
    Number(AsMutableBytes(bytes));
    state.SetObject("blob", Value::Bytes(std::move(bytes)));
  }
  char weight = 'w';
  state.Add(Whole("w", {1}), DType::kU8, &weight);
  const int64_t peak_before = PeakResidentBytes();
  Save(state, dir.path());
  EXPECT_LT(PeakResidentBytes() - peak_before, 128 * kMiB);
  state.SetObject("blob");
  Load(state, dir.path());
  const std::string& bytes = state.object("blob").AsBytes();
  ASSERT_EQ(bytes.size(), kTwo32 + 1);
  EXPECT_TRUE(IsNumbered(AsBytes(bytes)));
  EXPECT_EQ(bytes.back(), '!');

  // A format without objects says that it leaves this one out, and keeps no part of it.
  const TempDir out;
  std::string notes;
  const Context context{.on_note = [&](const std::string& note) { notes += note; }};
  Convert(OpenCheckpoint(dir.path()), out / "w.safetensors", context,
          {.format = Format::kSafetensors, .max_memory_bytes = 8 * kGiB});
  EXPECT_THAT(notes, ::testing::HasSubstr("'blob'"));
  EXPECT_LT(Slurp(out / "w.safetensors").size(), 1000);

  // A format that has objects, but none so large, refuses the conversion.
  for (const Format format : {Format::kTorch, Format::kDcp}) {
    const auto convert = [&] {
      Convert(OpenCheckpoint(dir.path()), out / "pickled", {},
              {.format = format, .max_memory_bytes = 8 * kGiB});
    };
    EXPECT_THAT(convert, ::testing::ThrowsMessage<Error>(::testing::HasSubstr("'blob'")));
    EXPECT_THAT(NamesIn(out.path()), ::testing::ElementsAre("w.safetensors"));
  }
}

}  // namespace
}  // namespace shardkeep::testing
