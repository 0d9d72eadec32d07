#include "ckpt/save.h"

#include <algorithm>
#include <map>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/digest/digest_term.h"
#include "ckpt/model/value_codec.h"
#include "ckpt/native/checkpoint_writer.h"
#include "ckpt/native/replica_check.h"
#include "ckpt/plan/save_plan.h"

namespace shardkeep {
namespace {

SavePlan PlanTogether(const StateDict& state, const Group& group) {
  std::vector<std::string> descriptions =
      group.Collect([&] { return Describe(state, group.rank(), group.size()).Serialize(); });
  return SavePlan::Parse(group.OnRoot([&] {
    SavePlanner planner;
    for (int rank = 0; rank < group.size(); ++rank) {
      planner.Add(rank, RankDescription::Parse(std::exchange(descriptions[rank], {})));
    }
    return planner.Finish().Serialize();
  }));
}

OutgoingObject Outgoing(std::string name, const StateDict::Object& object) {
  CheckName(name);
  const bool is_bytes = object.value.kind() == Value::Kind::kBytes;
  Value stored = object.value;
  try {
    if (!is_bytes) stored = Value::Bytes(EncodeValue(object.value));
  } catch (const Error& error) {
    Fail(error.kind(), "object {}: {}", Quoted(name), error.what());
  }
  const ByteSpan bytes = AsBytes(stored.AsBytes());
  return {{std::move(name), is_bytes, object.per_rank, std::ssize(bytes), Crc64(bytes)},
          [stored](int64_t offset, MutableByteSpan out) {
            std::memcpy(out.data(), stored.AsBytes().data() + offset, out.size());
          }};
}

std::vector<OutgoingObject> OutgoingObjects(const StateDict& state, const Group& group) {
  std::vector<OutgoingObject> objects;
  for (const auto& [name, object] : state.objects()) {
    objects.push_back(
        Outgoing(StoredName(name, object.per_rank, group.rank(), group.size()), object));
  }
  std::ranges::sort(objects, [](auto& a, auto& b) { return a.offer.name < b.offer.name; });
  return objects;
}

// What the plan asks of one rank's memory: the pieces that it writes, and those that it only
// compares.
class MemoryShare {
 public:
  MemoryShare(const StateDict& state, const SavePlan& plan, const Group& group)
      : catalog_(plan.catalog), file_(plan.file_ranks.Floor(group.rank())) {
    if (file_ >= 0 && plan.file_ranks[file_] != group.rank()) file_ = kNoFile;
    for (const auto& [name, tensor] : state.tensors()) {
      const size_t number =
          catalog_.IndexOf(StoredName(name, tensor.per_rank, group.rank(), group.size()));
      const Runs& holder_counts = plan.replica_tables[plan.replica_table_of[number]];
      for (const Piece& piece : tensor.pieces) {
        catalog_.tensors[number].cut->ForEachPiece(piece.box, [&](int64_t cell, const Box&) {
          const bool is_stored = (*catalog_.owners[number])[cell] == file_;
          const Held held{{{number, piece.box}, holder_counts[cell], is_stored}, &piece};
          if (is_stored || holder_counts[cell] > 1)
            (is_stored ? stored_ : compared_).push_back(held);
        });
      }
    }
    std::ranges::sort(stored_, [](auto& a, auto& b) { return a.replica.piece < b.replica.piece; });
  }

  std::vector<ShardContents> Shards() const {
    if (stored_.empty()) return {};
    ShardContents shard{.file = file_};
    for (const Held& held : stored_) shard.pieces.push_back(held.replica.piece);
    return {shard};
  }

  // Each thread fills one segment of the file at a time, and writes it.
  void Feed(ShardWriter& writer, int threads, ProgressMeter& meter) {
    std::map<int64_t, std::vector<size_t>> by_segment;
    for (size_t item = 0; item < stored_.size(); ++item) {
      const Range range = writer.RangeOf(item);
      for (int64_t at = RoundDown(range.begin, kDefaultSegmentBytes); at < range.end;
           at += kDefaultSegmentBytes) {
        by_segment[at].push_back(item);
      }
    }
    const std::vector<std::pair<int64_t, std::vector<size_t>>> segments(by_segment.begin(),
                                                                        by_segment.end());
    ParallelFor(std::ssize(segments), threads, [&](int64_t i) {
      const auto& [begin, items] = segments[i];
      for (const size_t item : items) {
        meter.Add(PutPart(writer, item, {begin, begin + kDefaultSegmentBytes}));
      }
    });
    for (size_t item = 0; item < stored_.size(); ++item) {
      stored_[item].replica.term = writer.TermOf(item);
    }
  }

  // After Feed.
  std::vector<Replica> Replicas(int threads) {
    ParallelFor(std::ssize(compared_), threads, [&](int64_t i) {
      Replica& replica = compared_[i].replica;
      replica.term = DigestTermOf(catalog_.tensors[replica.piece.tensor], *compared_[i].memory);
    });
    std::vector<Replica> replicas;
    for (const std::vector<Held>* list : {&stored_, &compared_}) {
      for (const Held& held : *list) {
        if (held.replica.holder_count > 1) replicas.push_back(held.replica);
      }
    }
    return replicas;
  }

 private:
  struct Held {
    Replica replica;
    const Piece* memory;
  };

  int64_t PutPart(ShardWriter& writer, size_t item, Range segment) const {
    const Piece& piece = *stored_[item].memory;
    const RunMap map(catalog_.tensors[stored_[item].replica.piece.tensor].dtype, piece.box.shape,
                     piece.strides, RowMajorStrides(piece.box.shape));
    const Range whole = writer.RangeOf(item);
    const Range part = Intersect(whole, segment);
    writer.Put(item, {part.begin - whole.begin, part.end - whole.begin},
               [&](int64_t position, MutableByteSpan out) {
                 map.Copy({position, position + std::ssize(out)},
                          static_cast<const std::byte*>(piece.data) + map.FromOffset(position),
                          out.data());
               });
    return part.size();
  }

  const Catalog& catalog_;
  int64_t file_;
  std::vector<Held> stored_;
  std::vector<Held> compared_;
};

}  // namespace

void Save(const StateDict& state, const std::string& path, const Context& context,
          const SaveOptions& options) {
  const Group group = context.group();
  const SavePlan plan = PlanTogether(state, group);
  MemoryShare share(state, plan, group);

  WriteJob job{.catalog = plan.catalog,
               .file_count = plan.file_ranks.size(),
               .overwrite = options.overwrite,
               .shards = share.Shards()};
  group.OnAll([&] { job.objects = OutgoingObjects(state, group); });
  job.feed = [&](std::span<const std::unique_ptr<ShardWriter>> writers, ProgressMeter& meter) {
    share.Feed(*writers.front(), context.thread_count(), meter);
  };
  job.check = [&] {
    std::vector<Replica> replicas;
    group.OnAll([&] { replicas = share.Replicas(context.thread_count()); });
    CheckReplicasAgree(plan.catalog, replicas, group);
  };
  WriteCheckpoint(path, std::move(job), context);
}

}  // namespace shardkeep
