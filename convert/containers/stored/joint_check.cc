#include "convert/containers/stored/joint_check.h"

#include <algorithm>
#include <map>
#include <memory>
#include <tuple>
#include <utility>
#include <vector>

#include "ckpt/base/archive.h"
#include "ckpt/base/parallel.h"
#include "ckpt/memory/buffer_pool.h"
#include "convert/containers/stored/record.h"

namespace shardkeep {
namespace {

// The ranks find some records only as they need them, so each numbers them in its own way. This
// names a record on all ranks.
struct RecordKey {
  uint64_t file = 0;
  int64_t begin = 0;
  int64_t size_bytes = 0;
  uint32_t crc = 0;

  friend auto operator<=>(const RecordKey&, const RecordKey&) = default;

  template <typename Archive>
  void serialize(Archive& archive) {
    archive(file, begin, size_bytes, crc);
  }
};

// A range of a record, which `rank` has read or is to read.
struct RankPart {
  Range bytes;
  int rank = 0;
  uint32_t crc = 0;

  template <typename Archive>
  void serialize(Archive& archive) {
    archive(bytes.begin, bytes.end, rank, crc);
  }
};

using PartsByRecord = std::map<RecordKey, std::vector<RankPart>>;
using OpenRecords = std::multimap<RecordKey, std::shared_ptr<Record>>;

OpenRecords PartlyReadRecords(const FileSet& files) {
  OpenRecords open;
  for (const std::shared_ptr<Record>& record : files.Records()) {
    const RecordPlace& place = record->place();
    if (!place.crc32 || !record->seen().IsStarted() || record->seen().Result()) continue;
    open.emplace(RecordKey{place.file, place.bytes.begin, record->size_bytes, *place.crc32},
                 record);
  }
  return open;
}

void AddParts(std::span<const std::string> messages, PartsByRecord& all) {
  for (const std::string& message : messages) {
    for (const auto& [key, parts] : Archived<PartsByRecord>::Read(message))
      all[key].insert(all[key].end(), parts.begin(), parts.end());
  }
}

// Keeps one of each set of parts with the same range and CRC. Two that differ in their CRCs both
// stay, and then spoil the record's.
void DropRepeats(std::vector<RankPart>& parts) {
  const auto key = [](const RankPart& part) { return std::tie(part.bytes, part.crc); };
  std::ranges::stable_sort(parts, {}, key);
  parts.erase(std::ranges::unique(parts, {}, key).begin(), parts.end());
}

// Returns the ranges of a record that an even number of `parts` cover, such as none. In the sum of
// the parts' CRCs those bytes cancel, so they must be read once more.
std::vector<Range> EvenlyCovered(std::span<const RankPart> parts, int64_t size_bytes) {
  std::vector<int64_t> edges = {0, size_bytes};
  for (const RankPart& part : parts) edges.insert(edges.end(), {part.bytes.begin, part.bytes.end});
  std::ranges::sort(edges);
  std::vector<Range> ranges;
  for (size_t i = 0; i < edges.size(); i += 2) {
    if (edges[i] < edges[i + 1]) ranges.push_back({edges[i], edges[i + 1]});
  }
  return ranges;
}

// Returns the reads that complete each record, and drops the repeats from `all`. Each read goes to
// the rank with the least to read among those that have the record open.
PartsByRecord AssignRest(PartsByRecord& all, int rank_count) {
  constexpr int64_t kMostInOneRead = 64 * kMiB;
  PartsByRecord reads;
  std::vector<int64_t> loads(rank_count);
  for (auto& [key, parts] : all) {
    std::vector<int> ranks;
    for (const RankPart& part : parts) {
      if (ranks.empty() || ranks.back() != part.rank) ranks.push_back(part.rank);
    }
    DropRepeats(parts);
    for (const Range& range : EvenlyCovered(parts, key.size_bytes)) {
      for (int64_t at = range.begin; at < range.end; at += kMostInOneRead) {
        const Range bytes{at, std::min(range.end, at + kMostInOneRead)};
        const int rank = std::ranges::min(ranks, {}, [&](int each) { return loads[each]; });
        loads[rank] += bytes.size();
        reads[key].push_back({bytes, rank});
      }
    }
  }
  return reads;
}

// Carries out this rank's `reads`, and returns their CRCs.
PartsByRecord ReadRest(const PartsByRecord& reads, int rank, const OpenRecords& open,
                       const FileSet& files, const ReadOptions& options) {
  std::vector<std::pair<RecordKey, RankPart>> steps;
  for (const auto& [key, parts] : reads) {
    for (const RankPart& part : parts) {
      for (int64_t at = part.bytes.begin; part.rank == rank && at < part.bytes.end;
           at += options.buffer_bytes) {
        steps.push_back({key, {{at, std::min(part.bytes.end, at + options.buffer_bytes)}, rank}});
      }
    }
  }
  BufferPool buffers;
  ParallelFor(std::ssize(steps), options.threads, [&](int64_t i) {
    auto& [key, step] = steps[i];
    const BufferPool::Lease buffer = buffers.Take(options.buffer_bytes);
    const ArrayRead read{
        {open.find(key)->second, DType::kU8, step.bytes.begin, {step.bytes.size()}, {1}},
        buffer.data(),
        {1}};
    files.Read({&read, 1}, {.buffer_bytes = options.buffer_bytes, .is_spot_check = true});
    step.crc = Crc32(ByteSpan(buffer.data(), step.bytes.size()));
  });
  PartsByRecord done;
  for (const auto& [key, step] : steps) done[key].push_back(step);
  return done;
}

std::vector<RecordKey> DamagedRecords(const PartsByRecord& all) {
  std::vector<RecordKey> damaged;
  for (const auto& [key, parts] : all) {
    uint32_t sum = 0;
    for (const RankPart& part : parts) sum ^= Crc32Term(part.crc, part.bytes, key.size_bytes);
    if (sum != Crc32Term(key.crc, {0, key.size_bytes}, key.size_bytes)) damaged.push_back(key);
  }
  return damaged;
}

}  // namespace

void CheckRecordsTogether(const FileSet& files, const ReadOptions& options, const Group& group) {
  OpenRecords open;
  const std::vector<std::string> seen = group.Collect([&] {
    open = PartlyReadRecords(files);
    PartsByRecord own;
    for (const auto& [key, record] : open) {
      for (const auto& [bytes, crc] : record->seen().Parts())
        own[key].push_back({bytes, group.rank(), crc});
    }
    return Encode(own);
  });
  PartsByRecord all;
  const PartsByRecord reads = group.OnRoot([&] {
    AddParts(seen, all);
    return AssignRest(all, group.size());
  });
  std::vector<std::string> rest;
  if (!reads.empty())
    rest =
        group.Collect([&] { return Encode(ReadRest(reads, group.rank(), open, files, options)); });
  const std::vector<RecordKey> damaged = group.OnRoot([&] {
    AddParts(rest, all);
    return DamagedRecords(all);
  });
  group.OnAll([&] {
    for (const RecordKey& key : damaged) {
      if (const auto found = open.find(key); found != open.end()) found->second->FailDamaged();
    }
  });
  for (const auto& [key, record] : open) record->ForgetReads();
}

}  // namespace shardkeep
