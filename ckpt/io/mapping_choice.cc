#include "ckpt/io/mapping_choice.h"

#include <sys/resource.h>

#include <algorithm>

namespace shardkeep {
namespace {

constexpr int kLongestPause = 32;

int64_t FaultsOfThread() {
  rusage usage = {};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_minflt;
}

// A fault maps either a huge page or 64 KiB of small ones. Reading wins once about a quarter of the
// bytes are on small pages.
int64_t MostFaultsFor(Range bytes) { return 2 + bytes.size() / (256 * kKiB); }

}  // namespace

bool MappingChoice::WithMapped(const ReadableFile& file, Range bytes,
                               const std::function<void(const std::byte*)>& use) {
  if (refusals_left_ > 0) {
    --refusals_left_;
    return false;
  }
  const int64_t faults_before = FaultsOfThread();
  return file.WithMapped(bytes, [&](const std::byte* data) {
    const bool was_costly = FaultsOfThread() - faults_before > MostFaultsFor(bytes);
    refusals_left_ = pause_ = was_costly ? std::clamp(2 * pause_, 1, kLongestPause) : 0;
    use(data);
  });
}

}  // namespace shardkeep
