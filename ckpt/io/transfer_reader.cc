#include "ckpt/io/transfer_reader.h"

#include <algorithm>
#include <vector>

#include "ckpt/base/parallel.h"
#include "ckpt/io/delivery.h"
#include "ckpt/io/file_util.h"

namespace shardkeep {
namespace {

// Bytes are checked and scattered in steps that are still in the L2 cache from being copied.
constexpr int64_t kStepBytes = 256 * kKiB;

// A load larger than this would only push everything else out of the processor's cache.
constexpr int64_t kLargeLoadBytes = 8 * kMiB;

std::vector<ReadStep> StepsOf(const ReadTask& task) {
  std::vector<ReadStep> steps;
  for (const ReadWindow& window : task) {
    for (const Range& range : NeededRanges(window)) {
      for (int64_t at = range.begin; at < range.end; at += kStepBytes) {
        steps.push_back({&window, {at, std::min(range.end, at + kStepBytes)}});
      }
    }
  }
  return steps;
}

// How many of `steps` one system call should fetch. A disk is worth asking for much at once, even
// with unwanted bytes in between; from the page cache only small steps are worth joining.
size_t StepsInOneRead(std::span<const ReadStep> steps, bool cached) {
  constexpr int64_t kSmallStep = 16 * kKiB;
  const int64_t max_gap = cached ? 4 * kKiB : 32 * kKiB;
  size_t count = 1;
  for (; count < steps.size(); ++count) {
    const Range last = steps[count - 1].bytes;
    const Range next = steps[count].bytes;
    if (next.begin - last.end > max_gap) break;
    if (cached && (std::max(last.size(), next.size()) > kSmallStep ||
                   next.end - steps[0].bytes.begin > kStepBytes)) {
      break;
    }
  }
  return count;
}

// Whether the kernel should copy cached bytes straight to `place`.
bool SuitsKernelCopy(const std::byte* place, int64_t offset) {
  // On AMD's Zen 3 and 4, its copy runs at a third of its speed if the target is slightly ahead of
  // the source within a page. Large blocks from malloc are 16 bytes ahead.
  const uintptr_t ahead = (reinterpret_cast<uintptr_t>(place) - offset) % 4096;
  return place != nullptr && (ahead == 0 || ahead >= 32);
}

// Reads the bytes of `steps`, and returns where they are.
const std::byte* Fetch(const ReadableFile& file, std::span<const ReadStep> steps, bool cached,
                       bool fused, std::byte* buffer) {
  const Range bytes{steps.front().bytes.begin, steps.back().bytes.end};
  std::byte* place = FinalPlaceOf(*steps.front().window, bytes);
  if (cached) {
    if (fused || !SuitsKernelCopy(place, bytes.begin)) place = buffer;
    ReadExactly(file, bytes.begin, MutableByteSpan(place, bytes.size()));
    return place;
  }
  const bool aligned = place != nullptr && AlignedRange(bytes) == bytes &&
                       reinterpret_cast<uintptr_t>(place) % kDirectAlignment == 0;
  return ReadDirectRange(file, bytes, aligned ? place : buffer);
}

void RunTask(const ReadableFile& file, const ReadTask& task, bool bypass_cache, bool is_large,
             std::byte* buffer) {
  const std::vector<ReadStep> all = StepsOf(task);
  const Range probe = all[all.size() / 2].bytes;
  const bool cached = !bypass_cache && file.IsCached(probe.begin + probe.size() / 2);
  const bool fused = is_large && PrefersWideCrc() && !task.front().any().extent->block_crcs.empty();
  Delivery delivery(file.path(), fused);
  for (std::span<const ReadStep> left = all; !left.empty();) {
    const std::span<const ReadStep> steps = left.first(StepsInOneRead(left, cached));
    const std::byte* data = Fetch(file, steps, cached, fused, buffer);
    for (const ReadStep& step : steps) {
      delivery.Deliver(step, data + (step.bytes.begin - steps.front().bytes.begin));
    }
    left = left.subspan(steps.size());
  }
}

int64_t WantedBytes(const ReadTask& task) {
  int64_t bytes = 0;
  for (const ReadWindow& window : task) {
    for (const TransferPart& part : window.parts) bytes += part.positions.size();
  }
  return bytes;
}

}  // namespace

void TransferReader::Run(std::span<const Transfer> transfers, const ReadOptions& options) {
  const int64_t buffer_bytes = std::max(kMaxBlockBytes, FloorPowerOfTwo(options.buffer_bytes));
  const std::vector<ReadTask> tasks = PlanReads(transfers, buffer_bytes);
  int64_t total_bytes = 0;
  int64_t longest = 0;
  for (const ReadTask& task : tasks) {
    total_bytes += WantedBytes(task);
    longest = std::max(longest, task.back().bytes.end - task.front().bytes.begin);
  }
  ProgressMeter meter(options.progress, total_bytes);
  ParallelFor(std::ssize(tasks), options.threads, [&](int64_t i) {
    const BufferPool::Lease buffer = buffers_.Take(longest + 2 * kDirectAlignment);
    const std::shared_ptr<const ReadableFile> file = files_.Get(tasks[i].front().any().file);
    RunTask(*file, tasks[i], options.bypass_cache, total_bytes > kLargeLoadBytes, buffer.data());
    meter.Add(WantedBytes(tasks[i]));
  });
}

}  // namespace shardkeep
