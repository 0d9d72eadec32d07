#include "ckpt/native/state_writer.h"

#include <algorithm>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/digest/digest_term.h"
#include "ckpt/model/value_codec.h"
#include "ckpt/native/checkpoint_writer.h"

namespace shardkeep {
namespace {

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
  return {{std::move(name), is_bytes, object.per_rank, std::ssize(bytes), Crc64(bytes),
           object.replicas == Replicas::kTakeFirst},
          [stored](int64_t offset, MutableByteSpan out) {
            std::memcpy(out.data(), stored.AsBytes().data() + offset, out.size());
          }};
}

std::vector<OutgoingObject> OutgoingObjects(const Capture& capture, const Group& group) {
  std::vector<OutgoingObject> objects;
  objects.reserve(capture.objects.size());
  for (const auto& [name, object] : capture.objects) {
    objects.push_back(
        Outgoing(StoredName(name, object.per_rank, group.rank(), group.size()), object));
  }
  std::ranges::sort(objects, [](auto& a, auto& b) { return a.offer.name < b.offer.name; });
  return objects;
}

int64_t PutPart(ShardWriter& writer, size_t item, DType dtype, const Piece& piece, Range segment) {
  const RunMap map(dtype, piece.box.shape, piece.strides, RowMajorStrides(piece.box.shape));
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

// Each thread fills one segment of the file at a time, and writes it.
void Feed(ShardWriter& writer, const Catalog& catalog, std::span<const Piece> pieces, int threads,
          ProgressMeter& meter) {
  std::map<int64_t, std::vector<size_t>> by_segment;
  for (size_t item = 0; item < pieces.size(); ++item) {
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
      const DType dtype = catalog.tensors[writer.contents().pieces[item].tensor].dtype;
      meter.Add(PutPart(writer, item, dtype, pieces[item], {begin, begin + kDefaultSegmentBytes}));
    }
  });
}

}  // namespace

Capture CaptureState(const StatePlan& plan, const StateDict& state,
                     std::span<const TypedPiece> pieces, Snapshot* snapshot, int threads) {
  Capture capture{.objects = state.objects()};
  const std::vector<TypedPiece> stored = plan.SelectStored(pieces);
  if (snapshot != nullptr) {
    capture.stored = snapshot->Take(stored, threads);
  } else {
    for (const TypedPiece& typed : stored) capture.stored.push_back(*typed.piece);
  }
  capture.compared.resize(plan.compared().size());
  ParallelFor(std::ssize(capture.compared), threads, [&](int64_t i) {
    const StatePlan::Held& held = plan.compared()[i];
    capture.compared[i] =
        DigestTermOf(plan.catalog().tensors[held.replica.piece.tensor], *pieces[held.piece].piece);
  });
  return capture;
}

void WriteCapture(StatePlan& plan, const Capture& capture, const std::string& path,
                  const Context& context, const SaveOptions& options) {
  const Group group = context.group();
  WriteJob job{.file_count = plan.file_count(), .overwrite = options.overwrite};
  if (options.metadata) job.metadata = options.metadata(group);
  std::vector<Replica> replicas;
  group.OnAll([&] {
    job.catalog = plan.catalog();
    job.shards = plan.Shards();
    job.objects = OutgoingObjects(capture, group);
    if (options.step) job.extensions[std::string(kStepExtension)] = std::to_string(*options.step);
    for (size_t i = 0; i < capture.compared.size(); ++i) {
      replicas.emplace_back(plan.compared()[i].replica).term = capture.compared[i];
    }
  });
  job.feed = [&](std::span<const std::unique_ptr<ShardWriter>> writers, ProgressMeter& meter) {
    ShardWriter& writer = *writers.front();
    Feed(writer, plan.catalog(), capture.stored, context.thread_count(), meter);
    for (size_t item = 0; item < plan.stored().size(); ++item) {
      const Replica& replica = plan.stored()[item].replica;
      if (replica.holder_count > 1) replicas.emplace_back(replica).term = writer.TermOf(item);
    }
  };
  job.check = [&] { CheckReplicasAgree(plan.catalog(), replicas, group); };
  WriteCheckpoint(path, std::move(job), context);
}

void WriteState(std::unique_ptr<StatePlan>& plan, const StateDict& state, const std::string& path,
                const Context& context, const SaveOptions& options) {
  StatePlan::Update(plan, state, context.group());
  Capture capture;
  context.group().OnAll([&] {
    capture = CaptureState(*plan, state, PiecesOf(state), nullptr, context.thread_count());
  });
  WriteCapture(*plan, capture, path, context, options);
}

}  // namespace shardkeep
