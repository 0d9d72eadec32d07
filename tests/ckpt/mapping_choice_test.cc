#include "ckpt/io/mapping_choice.h"

#include <sys/mman.h>
#include <sys/resource.h>

#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace shardkeep::testing {
namespace {

// A file whose mappings take as many page faults as those of small or of huge pages do.
class FaultingFile final : public ReadableFile {
 public:
  const std::string& path() const override { return path_; }
  const FileInfo& info() const override { return info_; }
  int64_t Read(int64_t, MutableByteSpan) const override { return 0; }
  int64_t ReadDirect(int64_t, MutableByteSpan) const override { return 0; }
  bool IsCached(int64_t) const override { return true; }

  bool WithMapped(Range bytes, const std::function<void(const std::byte*)>& use) const override {
    void* start =
        mmap(nullptr, bytes.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(start, bytes.size(), MADV_NOHUGEPAGE);
    auto* data = static_cast<std::byte*>(start);
    for (int64_t at = 0; at < bytes.size(); at += bytes_per_fault) data[at] = std::byte{1};
    use(data);
    munmap(start, bytes.size());
    return true;
  }

  int64_t bytes_per_fault = 2 * kMiB;

 private:
  std::string path_;
  FileInfo info_;
};

TEST(MappingChoiceTest, SmallPagesAreSeldomMappedAndHugeOnesAlways) {
  rusage usage = {};
  getrusage(RUSAGE_THREAD, &usage);
  if (usage.ru_minflt == 0) GTEST_SKIP() << "this kernel does not count page faults";
  FaultingFile file;
  MappingChoice choice;
  const auto mapped_among = [&](int calls) {
    std::vector<int> mapped;
    for (int call = 0; call < calls; ++call) {
      bool was_used = false;
      const bool was_mapped =
          choice.WithMapped(file, {0, 16 * kMiB}, [&](const std::byte*) { was_used = true; });
      EXPECT_EQ(was_used, was_mapped);
      if (was_mapped) mapped.push_back(call);
    }
    return mapped;
  };
  EXPECT_THAT(mapped_among(4), ::testing::ElementsAre(0, 1, 2, 3));
  file.bytes_per_fault = 64 * kKiB;
  EXPECT_THAT(mapped_among(102), ::testing::ElementsAre(0, 2, 5, 10, 19, 36, 69));
  file.bytes_per_fault = 2 * kMiB;
  EXPECT_THAT(mapped_among(4), ::testing::ElementsAre(0, 1, 2, 3));
}

}  // namespace
}  // namespace shardkeep::testing
