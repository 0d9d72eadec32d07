#include "convert/containers/stored/joint_check.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <memory>
#include <set>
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
    // No other rank can vouch for bytes whose CRC this one has not kept.
    if (record->seen().HasDropped()) continue;
    open.emplace(RecordKey{place.file, place.bytes.begin, record->size_bytes, *place.crc32},
                 record);
  }
  return open;
}

PartsByRecord PartsIn(std::span<const std::string> messages) {
  PartsByRecord all;
  for (const std::string& message : messages) {
    for (const auto& [key, parts] : Archived<PartsByRecord>::Read(message))
      all[key].insert(all[key].end(), parts.begin(), parts.end());
  }
  return all;
}

// What rank 0 knows of one record. Two parts that overlap cannot both go into its CRC, and a sum of
// both would not show damage that they have in common. So their bytes are read once more, and each
// is compared with those.
struct RecordCheck {
  std::vector<RankPart> summed;    // Disjoint parts. In the end they cover the record.
  std::vector<RankPart> compared;  // Each of these begins and ends where some of `summed` do.
};

// Sorts the `parts` that the ranks have read into the two kinds. Of parts with the same range and
// CRC, one stands for all.
RecordCheck Classify(std::vector<RankPart> parts) {
  const auto key = [](const RankPart& part) { return std::tie(part.bytes, part.crc); };
  std::ranges::sort(parts, {}, key);
  parts.erase(std::ranges::unique(parts, {}, key).begin(), parts.end());
  RecordCheck check;
  int64_t reached = 0;
  for (size_t i = 0; i < parts.size(); ++i) {
    const Range bytes = parts[i].bytes;
    const bool overlaps =
        bytes.begin < reached || (i + 1 < parts.size() && parts[i + 1].bytes.begin < bytes.end);
    (overlaps ? check.compared : check.summed).push_back(parts[i]);
    reached = std::max(reached, bytes.end);
  }
  return check;
}

// Returns the ranges that `check.summed` lacks, cut at the ends of the compared parts.
std::vector<Range> RangesToRead(const RecordCheck& check, int64_t size_bytes) {
  std::set<int64_t> edges = {0, size_bytes};
  for (const std::vector<RankPart>* parts : {&check.summed, &check.compared}) {
    for (const RankPart& part : *parts) edges.insert({part.bytes.begin, part.bytes.end});
  }
  std::vector<Range> ranges;
  for (auto edge = edges.begin(); *edge != size_bytes; ++edge) {
    const Range range{*edge, *std::next(edge)};
    if (!std::ranges::binary_search(check.summed, range, {}, &RankPart::bytes))
      ranges.push_back(range);
  }
  return ranges;
}

// Fills `checks`, and returns the reads that complete them. Each read goes to the rank with the
// least to read among those that have the record open.
PartsByRecord AssignRest(const PartsByRecord& seen, int rank_count,
                         std::map<RecordKey, RecordCheck>& checks) {
  constexpr int64_t kMostInOneRead = 64 * kMiB;
  PartsByRecord reads;
  std::vector<int64_t> loads(rank_count);
  for (const auto& [key, parts] : seen) {
    const RecordCheck& check = checks[key] = Classify(parts);
    for (const Range& range : RangesToRead(check, key.size_bytes)) {
      for (int64_t at = range.begin; at < range.end; at += kMostInOneRead) {
        const Range bytes{at, std::min(range.end, at + kMostInOneRead)};
        const int rank = std::ranges::min(parts, {}, [&](const RankPart& part) {
                           return loads[part.rank];
                         }).rank;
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

bool IsIntact(const RecordKey& key, const RecordCheck& check) {
  const auto term = [&](const RankPart& part) {
    return Crc32Term(part.crc, part.bytes, key.size_bytes);
  };
  // `sums` maps the end of each summed part to the sum of the terms up to there.
  std::map<int64_t, uint32_t> sums = {{0, 0}};
  for (const RankPart& part : check.summed) sums[part.bytes.end] = term(part);
  uint32_t sum = 0;
  for (auto& [end, own] : sums) own = sum ^= own;
  return sum == term({{0, key.size_bytes}, 0, key.crc}) &&
         std::ranges::all_of(check.compared, [&](const RankPart& part) {
           return (sums.at(part.bytes.end) ^ sums.at(part.bytes.begin)) == term(part);
         });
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
  std::map<RecordKey, RecordCheck> checks;
  const PartsByRecord reads =
      group.OnRoot([&] { return AssignRest(PartsIn(seen), group.size(), checks); });
  std::vector<std::string> rest;
  if (!reads.empty())
    rest =
        group.Collect([&] { return Encode(ReadRest(reads, group.rank(), open, files, options)); });
  const std::vector<RecordKey> damaged = group.OnRoot([&] {
    for (const auto& [key, parts] : PartsIn(rest))
      std::ranges::copy(parts, std::back_inserter(checks.at(key).summed));
    std::vector<RecordKey> keys;
    for (const auto& [key, check] : checks) {
      if (!IsIntact(key, check)) keys.push_back(key);
    }
    return keys;
  });
  group.OnAll([&] {
    for (const RecordKey& key : damaged) {
      if (const auto found = open.find(key); found != open.end()) found->second->FailDamaged();
    }
  });
  for (const auto& [key, record] : open) record->ForgetReads();
}

}  // namespace shardkeep
