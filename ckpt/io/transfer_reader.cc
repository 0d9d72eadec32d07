#include "ckpt/io/transfer_reader.h"

#include <algorithm>
#include <vector>

#include "ckpt/base/fail.h"
#include "ckpt/base/parallel.h"
#include "ckpt/base/text.h"
#include "ckpt/digest/crc64.h"
#include "ckpt/io/file_util.h"

namespace shardkeep {
namespace {

// Bytes are checked and scattered in steps that are still in the L2 cache from being copied.
constexpr int64_t kStepBytes = 256 * kKiB;

// Whole blocks of one window.
struct Step {
  const ReadWindow* window;
  Range bytes;
};

std::vector<Step> StepsOf(const ReadTask& task) {
  std::vector<Step> steps;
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
size_t StepsInOneRead(std::span<const Step> steps, bool cached) {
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

Range PositionsIn(const TransferPart& part, Range bytes) {
  const Transfer& transfer = *part.transfer;
  return Intersect(part.positions, {transfer.map.PositionAt(bytes.begin - transfer.from),
                                    transfer.map.PositionAt(bytes.end - transfer.from)});
}

// Where the caller wants all of `bytes`, just as they lie in the file; null if nowhere.
std::byte* FinalPlaceOf(const ReadWindow& window, Range bytes) {
  for (const TransferPart& part : window.parts) {
    const RunMap& map = part.transfer->map;
    const Range positions = PositionsIn(part, bytes);
    if (positions.size() == bytes.size() &&
        positions.begin % map.run_bytes() + positions.size() <= map.run_bytes()) {
      return part.transfer->to + map.ToOffset(positions.begin);
    }
  }
  return nullptr;
}

void CheckBlocks(const ReadableFile& file, const Step& step, const std::byte* data) {
  const Transfer& transfer = step.window->any();
  const Extent& extent = *transfer.extent;
  if (extent.block_crcs.empty()) return;
  for (int64_t at = step.bytes.begin; at < step.bytes.end; at += extent.block_bytes) {
    const Range block{at, std::min(step.bytes.end, at + extent.block_bytes)};
    if (Crc64(ByteSpan(data + (at - step.bytes.begin), block.size())) !=
        extent.block_crcs[(at - extent.offset) / extent.block_bytes]) {
      Fail(ErrorKind::kCorrupt, "{} Copy the file again, or use an earlier checkpoint.",
           DescribeBadBlock(file.path(), transfer.name, block));
    }
  }
}

// `data` may be the final place of one of the parts, which then needs no copy.
void Scatter(const Step& step, const std::byte* data) {
  for (const TransferPart& part : step.window->parts) {
    const Range positions = PositionsIn(part, step.bytes);
    if (positions.empty()) continue;
    const Transfer& transfer = *part.transfer;
    const std::byte* from =
        data + (transfer.from + transfer.map.FromOffset(positions.begin) - step.bytes.begin);
    std::byte* to = transfer.to + transfer.map.ToOffset(positions.begin);
    if (from != to) transfer.map.Copy(positions, from, to);
  }
}

// Reads the bytes of `steps`, and returns where they are.
const std::byte* Fetch(const ReadableFile& file, std::span<const Step> steps, bool cached,
                       std::byte* buffer) {
  const Range bytes{steps.front().bytes.begin, steps.back().bytes.end};
  std::byte* place = FinalPlaceOf(*steps.front().window, bytes);
  if (cached) {
    if (place == nullptr) place = buffer;
    ReadExactly(file, bytes.begin, MutableByteSpan(place, bytes.size()));
    return place;
  }
  const bool aligned = place != nullptr && AlignedRange(bytes) == bytes &&
                       reinterpret_cast<uintptr_t>(place) % kDirectAlignment == 0;
  return ReadDirectRange(file, bytes, aligned ? place : buffer);
}

void RunTask(const ReadableFile& file, const ReadTask& task, bool bypass_cache, std::byte* buffer) {
  const std::vector<Step> all = StepsOf(task);
  const Range probe = all[all.size() / 2].bytes;
  const bool cached = !bypass_cache && file.IsCached(probe.begin + probe.size() / 2);
  for (std::span<const Step> left = all; !left.empty();) {
    const std::span<const Step> steps = left.first(StepsInOneRead(left, cached));
    const std::byte* data = Fetch(file, steps, cached, buffer);
    for (const Step& step : steps) {
      const std::byte* step_data = data + (step.bytes.begin - steps.front().bytes.begin);
      CheckBlocks(file, step, step_data);
      Scatter(step, step_data);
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
    RunTask(*file, tasks[i], options.bypass_cache, buffer.data());
    meter.Add(WantedBytes(tasks[i]));
  });
}

std::string DescribeBadBlock(const std::string& path, std::string_view name, Range block) {
  return fmt::format("{}: {} is damaged: bytes {} to {} of the file do not match their checksum.",
                     path, Quoted(name), block.begin, block.end - 1);
}

}  // namespace shardkeep
