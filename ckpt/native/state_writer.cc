#include "ckpt/native/state_writer.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/progress.h"
#include "ckpt/base/stopwatch.h"
#include "ckpt/base/text.h"
#include "ckpt/digest/crc64.h"
#include "ckpt/model/value_codec.h"
#include "ckpt/native/checkpoint_writer.h"
#include "ckpt/native/copy_state.h"
#include "ckpt/native/piece_writer.h"

namespace shardkeep {
namespace {

constexpr int64_t kSmallReplicaBytes = 64 * kKiB;
constexpr int64_t kAnySize = std::numeric_limits<int64_t>::max();

OutgoingObject Outgoing(std::string name, const StateDict::Object& object) {
  CheckName(name);
  const bool is_bytes = object.value.kind() == Value::Kind::kBytes;
  Value stored = object.value;
  try {
    if (!is_bytes) stored = Value::Bytes(EncodeValue(object.value));
  } catch (const Error& error) {
    FailBecause(error, "object {}: {}", Quoted(name), error.message());
  }
  const ByteSpan bytes = AsBytes(stored.AsBytes());
  return {{std::move(name), is_bytes, object.per_rank, std::ssize(bytes), Crc64(bytes),
           object.replicas},
          [stored](int64_t offset, MutableByteSpan out) {
            std::memcpy(out.data(), stored.AsBytes().data() + offset, out.size());
          }};
}

std::vector<OutgoingObject> OutgoingObjects(const std::map<std::string, StateDict::Object>& own,
                                            const Group& group) {
  std::vector<OutgoingObject> objects;
  objects.reserve(own.size());
  for (const auto& [name, object] : own) {
    objects.push_back(
        Outgoing(StoredName(name, object.per_rank, group.rank(), group.size()), object));
  }
  std::ranges::sort(objects, [](auto& a, auto& b) { return a.offer.name < b.offer.name; });
  return objects;
}

// Small pieces cost more time to gather than to write. Large segments then gain no speed, but take
// memory and leave threads idle.
int64_t SegmentBytesFor(const Catalog& catalog, std::span<const ShardContents> shards) {
  constexpr int64_t kSmallPieceBytes = 4 * kKiB;
  constexpr size_t kManyPieces = 1024;
  if (shards.empty() || shards.front().pieces.size() < kManyPieces) return kDefaultSegmentBytes;
  const ShardContents& shard = shards.front();
  const bool are_small = shard.PieceBytes(catalog) < kSmallPieceBytes * std::ssize(shard.pieces);
  return are_small ? kMiB : kDefaultSegmentBytes;
}

// Writes the pieces that this rank stores, and records their DigestTerms in `capture`.
void WriteStored(ShardWriter& writer, const StatePlan& plan, Capture& capture, int threads,
                 ProgressMeter& meter) {
  WritePieces(writer, capture.stored, threads, meter);
  for (size_t item = 0; item < capture.stored.size(); ++item) {
    const TypedPiece& stored = capture.stored[item];
    capture.checksums[item].term = writer.TermOf(item);
    if (!stored.device_term || stored.device_term == writer.TermOf(item)) continue;
    Fail(ErrorKind::kDevice,
         "tensor {}: the bytes of {} that reached the host are not those on the device, so nothing "
         "was saved. Leave tensors alone until they are copied; if you did, test the GPU and the "
         "host's memory.",
         Quoted(plan.TensorOf(plan.stored()[item]).name), FormatBox(stored.piece->box));
  }
}

void RequireSameMetric(std::optional<double> metric, const std::string& path, const Group& group) {
  // These two values are the bits of different NaNs, so no other metric has them.
  constexpr uint64_t kNoMetric = ~uint64_t{0};
  constexpr uint64_t kAnyNan = kNoMetric - 1;
  uint64_t bits = kNoMetric;
  if (metric) bits = std::isnan(*metric) ? kAnyNan : std::bit_cast<uint64_t>(*metric + 0.0);
  if (group.AllEqual(bits)) return;
  Fail(ErrorKind::kInvalidArgument,
       "{}: the ranks gave different metrics, so nothing was saved. Reduce the metric over the "
       "ranks first, and give the result on all of them.",
       path);
}

}  // namespace

void RunAfterCommit(const SaveOptions& options, const std::string& path, const Group& group) {
  try {
    group.OnAll([&] {
      if (options.after_commit) options.after_commit();
    });
  } catch (const Error& error) {
    FailBecause(error, "{} That was after the commit, so {} is saved.", error.message(), path);
  }
}

StatePlan& StateWriter::Plan(const StateDict& state, const Group& group,
                             const std::exception_ptr& failure) {
  StatePlan::Update(plan_, state, group, failure);
  return *plan_;
}

StateWriter::Captured StateWriter::CaptureOwn(const StateDict& state,
                                              std::span<const TypedPiece> pieces,
                                              Snapshot* snapshot, const Context& context) const {
  return {CaptureState(*plan_, state, pieces,
                       {.snapshot = snapshot, .threads = context.thread_count()}),
          state.objects()};
}

// A blocking save gets the DigestTerms of what it stores from the write, at no cost. So it compares
// only the small replicas beforehand, which is where ranks mostly differ. It compares all if they
// differed in the last save, or if they are compared by fingerprints.
StateWriter::Captured StateWriter::CaptureAndCompare(const StateDict& state,
                                                     std::span<const TypedPiece> pieces,
                                                     Snapshot* snapshot, const Context& context) {
  const Group group = context.group();
  const int threads = context.thread_count();
  // The snapshot would be taken in vain if the copies then needed another plan.
  Snapshot* const first_snapshot = expects_copies_ ? nullptr : snapshot;
  Captured captured;
  std::vector<Replica> replicas;
  std::exception_ptr failure;
  try {
    if (snapshot == nullptr && state.device()) state.device()->OrderAfterCaller();
    captured = CaptureOwn(state, pieces, first_snapshot, context);
    captured.is_compared = snapshot != nullptr || expects_copies_ || plan_->compares_fingerprints();
    replicas = ReplicasOf(*plan_, captured.capture,
                          captured.is_compared ? kAnySize : kSmallReplicaBytes, threads);
  } catch (...) {
    failure = std::current_exception();
  }
  if (!ReplicasAgree(plan_->catalog(), replicas, group, failure)) {
    group.OnAll([&] { replicas = ReplicasOf(*plan_, captured.capture, kAnySize, threads); });
    captured.copies = FindDifferingCopies(plan_->catalog(), replicas, group);
    captured.is_compared = true;
  }
  expects_copies_ = !captured.copies.empty();

  const CaptureOptions again{.snapshot = snapshot, .compares = false, .threads = threads};
  if (expects_copies_) {
    CopyState apart;
    group.OnAll([&] {
      apart = WithCopiesApart(state, pieces, plan_->catalog(), captured.copies, group.rank());
    });
    StatePlan::Update(plan_with_copies_, apart.state, group);
    group.OnAll([&] {
      captured.capture = CaptureState(*plan_with_copies_, apart.state, apart.pieces, again);
    });
  } else if (snapshot != first_snapshot) {
    group.OnAll([&] { captured.capture = CaptureState(*plan_, state, pieces, again); });
  }
  return captured;
}

StateWriter::Captured StateWriter::Take(const StateDict& state, std::span<const TypedPiece> pieces,
                                        Snapshot& snapshot, const Context& context,
                                        const std::function<void(bool is_whole)>& on_copied) {
  Captured captured;
  if (plan_->keeps_copies()) captured = CaptureAndCompare(state, pieces, &snapshot, context);
  context.group().OnAll([&] {
    // The caller is released at once even if the copy fails. It gets the error later, as the other
    // ranks do.
    try {
      if (!plan_->keeps_copies()) captured = CaptureOwn(state, pieces, &snapshot, context);
    } catch (...) {
      on_copied(false);
      throw;
    }
    on_copied(true);
  });
  return captured;
}

std::optional<SaveReport> StateWriter::TryWrite(Captured captured, const std::string& path,
                                                const Context& context,
                                                const SaveOptions& options) {
  const Group group = context.group();
  const int threads = context.thread_count();
  StatePlan& plan = captured.copies.empty() ? *plan_ : *plan_with_copies_;
  WriteJob job{.catalog = &plan.catalog(), .file_count = plan.file_count()};
  RequireSameMetric(options.metric, path, group);
  if (options.metadata) job.metadata = options.metadata(group);
  group.OnAll([&] {
    job.shards = plan.Shards();
    job.objects = OutgoingObjects(captured.objects, group);
    job.segment_bytes = SegmentBytesFor(plan.catalog(), job.shards);
    job.copies = std::move(captured.copies);
    job.copies.layout = plan.layout_terms();
  });
  job.write_pieces = [&](std::span<const std::unique_ptr<ShardWriter>> writers,
                         ProgressMeter& meter) {
    WriteStored(*writers.front(), plan, captured.capture, threads, meter);
  };
  job.may_commit = [&] {
    if (captured.is_compared) return true;
    const std::vector<Replica> replicas = ReplicasOf(plan, captured.capture, kAnySize, threads);
    return ReplicasAgree(plan.catalog(), replicas, group) ||
           FindDifferingCopies(plan.catalog(), replicas, group).empty();
  };
  const std::optional<WrittenCheckpoint> written =
      WriteCheckpoint(path, std::move(job), context, options);
  if (!written) return std::nullopt;
  WarnOfNewCopies(written->copies, path, context);
  return written->sizes;
}

void StateWriter::WarnOfNewCopies(const CopyTable& copies, const std::string& path,
                                  const Context& context) {
  std::vector<std::string> names = copies.Names();
  std::erase_if(names, [&](const std::string& name) { return !warned_names_.insert(name).second; });
  if (names.empty()) return;
  context.Warn(
      fmt::format("{}: the ranks hold different copies of {}. All of them are saved, and each rank "
                  "gets its own back only on the same {} in the same layout.",
                  path, QuotedList(names), Counted(copies.rank_count, "rank")));
}

SaveReport StateWriter::Write(Captured captured, const std::string& path, const Context& context,
                              const SaveOptions& options) {
  if (const auto sizes = TryWrite(std::move(captured), path, context, options)) return *sizes;
  throw std::logic_error("replicas that may differ were not compared before the write");
}

SaveReport StateWriter::Save(const StateDict& state, const std::string& path,
                             const Context& context, const SaveOptions& options) {
  const Stopwatch stopwatch;
  SaveReport report = WriteBlocking(state, path, context, options);
  if (options.after_commit) RunAfterCommit(options, path, context.group());
  report.seconds = report.stall_seconds = options.earlier_seconds + stopwatch.seconds();
  if (options.on_saved) options.on_saved(report);
  return report;
}

SaveReport StateWriter::WriteBlocking(const StateDict& state, const std::string& path,
                                      const Context& context, const SaveOptions& options) {
  Plan(state, context.group());
  if (!plan_->keeps_copies()) {
    Captured captured;
    context.group().OnAll([&] {
      if (state.device()) state.device()->OrderAfterCaller();
      captured = CaptureOwn(state, PiecesOf(state), nullptr, context);
    });
    return Write(std::move(captured), path, context, options);
  }

  // The write may have to be repeated, and the maker of metadata is called only once.
  SaveOptions repeatable = options;
  if (options.metadata) {
    repeatable.metadata = [made = options.metadata(context.group())](const Group&) { return made; };
  }
  const auto capture = [&] { return CaptureAndCompare(state, PiecesOf(state), nullptr, context); };
  if (const auto sizes = TryWrite(capture(), path, context, repeatable)) return *sizes;
  expects_copies_ = true;
  return Write(capture(), path, context, repeatable);
}

}  // namespace shardkeep
