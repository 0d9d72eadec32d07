#include "ckpt/native/state_writer.h"

#include <algorithm>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/device/device_terms.h"
#include "ckpt/digest/digest_term.h"
#include "ckpt/model/value_codec.h"
#include "ckpt/native/checkpoint_writer.h"
#include "ckpt/native/shard_feed.h"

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

void WriteStored(ShardWriter& writer, const StatePlan& plan, const Capture& capture, int threads,
                 ProgressMeter& meter) {
  const auto tensor_of = [&](size_t item) -> const TensorInfo& {
    return plan.catalog().tensors[plan.stored()[item].replica.piece.tensor];
  };
  std::vector<TypedPiece> pieces;
  pieces.reserve(capture.stored.size());
  for (const Capture::Stored& stored : capture.stored) {
    pieces.push_back({.dtype = tensor_of(pieces.size()).dtype,
                      .piece = &stored.piece,
                      .device = stored.is_on_device ? capture.device.get() : nullptr});
  }
  FeedShard(writer, pieces, threads, meter);
  for (size_t item = 0; item < pieces.size(); ++item) {
    if (capture.stored[item].device_term.value_or(writer.TermOf(item)) == writer.TermOf(item))
      continue;
    Fail(ErrorKind::kDevice,
         "tensor {}: the bytes of {} that reached the host are not those on the device, so nothing "
         "was saved. Leave tensors alone until they are copied; if you did, test the GPU and the "
         "host's memory.",
         Quoted(tensor_of(item).name), FormatBox(pieces[item].piece->box));
  }
}

}  // namespace

Capture CaptureState(const StatePlan& plan, const StateDict& state,
                     std::span<const TypedPiece> pieces, Snapshot* snapshot, int threads) {
  Capture capture{.objects = state.objects(), .device = state.device()};
  const auto tensor_of = [&](const StatePlan::Held& held) -> const TensorInfo& {
    return plan.catalog().tensors[held.replica.piece.tensor];
  };
  DeviceTerms device_terms;
  for (const auto* list : {&plan.stored(), &plan.compared()}) {
    for (const StatePlan::Held& held : *list) device_terms.Add(tensor_of(held), pieces[held.piece]);
  }
  device_terms.Start();
  const std::vector<TypedPiece> stored = plan.SelectStored(pieces);
  std::vector<Piece> copies;
  if (snapshot != nullptr) copies = snapshot->Take(stored, threads);
  device_terms.Wait();
  for (size_t i = 0; i < stored.size(); ++i) {
    const bool is_copied = snapshot != nullptr && !stored[i].is_snapshot;
    Capture::Stored& entry = capture.stored.emplace_back();
    entry.piece = is_copied ? std::move(copies[i]) : Piece(*stored[i].piece);
    entry.is_on_device = stored[i].device != nullptr && !is_copied;
    entry.device_term = device_terms.Of(stored[i]);
  }
  capture.compared.resize(plan.compared().size());
  ParallelFor(std::ssize(capture.compared), threads, [&](int64_t i) {
    const StatePlan::Held& held = plan.compared()[i];
    const std::optional<uint64_t> term = device_terms.Of(pieces[held.piece]);
    capture.compared[i] = term ? *term : DigestTermOf(tensor_of(held), *pieces[held.piece].piece);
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
    job.extensions = options.extensions;
    if (options.step) job.extensions[std::string(kStepExtension)] = std::to_string(*options.step);
    for (size_t i = 0; i < capture.compared.size(); ++i) {
      replicas.emplace_back(plan.compared()[i].replica).term = capture.compared[i];
    }
  });
  job.feed = [&](std::span<const std::unique_ptr<ShardWriter>> writers, ProgressMeter& meter) {
    ShardWriter& writer = *writers.front();
    WriteStored(writer, plan, capture, context.thread_count(), meter);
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
    if (state.device()) state.device()->OrderAfterCaller();
    capture = CaptureState(*plan, state, PiecesOf(state), nullptr, context.thread_count());
  });
  WriteCapture(*plan, capture, path, context, options);
}

}  // namespace shardkeep
