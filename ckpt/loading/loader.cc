#include "ckpt/loading/loader.h"

#include <algorithm>
#include <atomic>
#include <set>
#include <utility>

#include "ckpt/base/archive.h"
#include "ckpt/base/fail.h"
#include "ckpt/base/progress.h"
#include "ckpt/base/text.h"
#include "ckpt/device/device_reader.h"
#include "ckpt/digest/crc64.h"
#include "ckpt/dist/distinct.h"
#include "ckpt/model/naming.h"
#include "ckpt/model/per_rank.h"
#include "ckpt/native/own_copies.h"
#include "ckpt/native/same_checkpoint.h"
#include "ckpt/stream/cast_reader.h"

namespace shardkeep {
namespace {

// Returns the sorted union of every rank's names. Equal lists travel once, since with a wrong
// prefix all ranks miss all their names, which are mostly the same. All ranks must call this
// together.
std::vector<std::string> Unite(const std::set<std::string>& mine, const Group& group) {
  std::vector<std::string> names(mine.begin(), mine.end());
  const Distinct lists = GatherDistinct(Encode(names), group);
  return group.OnRoot([&] {
    std::set<std::string> all;
    for (const std::string& encoded : lists.messages) {
      Decode(encoded, names);
      all.insert(names.begin(), names.end());
    }
    return std::vector<std::string>(all.begin(), all.end());
  });
}

std::vector<Remedy> MismatchRemedies(const LoadReport& report, bool any_rename) {
  if (report.unexpected.empty()) {
    return {
        {"To load the rest, and leave these at their present values", {Unset(Option::kStrict)}}};
  }
  std::vector<Remedy> remedies;
  if (!report.missing.empty())
    remedies.push_back({"If the names differ by a prefix", {Set(Option::kRename)}});
  // Patterns apply to the state's names, which are not the stored ones after a rename, or for a
  // value that was saved per rank.
  const auto is_per_rank = [](const std::string& name) { return WithoutRank(name) != name; };
  std::vector<std::string> patterns;
  if (!any_rename && std::ranges::none_of(report.unexpected, is_per_rank))
    patterns = ExactPatterns(report.unexpected);
  remedies.push_back({"Only if the stored ones are meant to stay unloaded",
                      {Set(Option::kExclude, std::move(patterns))}});
  remedies.push_back(
      {"To load only what matches, and leave all else unloaded", {Unset(Option::kStrict)}});
  return remedies;
}

void RequireExactMatch(const Source& source, const LoadReport& report, bool any_rename) {
  if (report.missing.empty() && report.unexpected.empty()) return;
  std::string message = source.path() + ": the checkpoint does not match the request.";
  if (!report.missing.empty()) {
    message += fmt::format(" Requested but not stored: {}.", QuotedList(report.missing));
  }
  if (!report.unexpected.empty()) {
    message += fmt::format(" Stored but not requested: {}.", QuotedList(report.unexpected));
  }
  Fail(report.missing.empty() ? ErrorKind::kInvalidArgument : ErrorKind::kNotFound,
       MismatchRemedies(report, any_rename),
       "{} Check that the request describes the model that was saved.", message);
}

int64_t BytesOf(std::span<const TensorRead> reads, std::span<const DType> dtypes) {
  int64_t bytes = 0;
  for (size_t i = 0; i < reads.size(); ++i) {
    bytes += ByteCount(dtypes[i], ElementCount(reads[i].piece.box.shape));
  }
  return bytes;
}

}  // namespace

Loader::Loader(StateDict& state, const Source& source, const Context& context,
               const LoadOptions& options)
    : state_(state), context_(context) {
  const Group group = context.group();
  RequireSameSource(WithEveryCopy(source), group);
  // The ranks must number the stored names alike, and these patterns can change the names.
  if (!group.AllEqual(Crc64(AsBytes(Encode(options.take_first))))) {
    Fail(ErrorKind::kInvalidArgument,
         "{}: the ranks give different patterns for taking the first copy. Give all the same.",
         source.path());
  }
  group.OnAll([&] {
    const SourcePtr borrowed(SourcePtr(), &source);
    source_ = requested_ = ChooseCopies(borrowed, ChoiceForLoad(options, group));
    request_.emplace(state, *requested_, options, group.rank(), group.size());
  });
  const LoadRequest::Combined combined = request_->Combine(group);
  if (combined.any_missing) report_.missing = Unite(request_->missing(), group);
  report_.unexpected = combined.unexpected;
  if (combined.any_strict) {
    RequireExactMatch(source, report_, combined.any_rename);
    if (combined.any_include) group.OnAll([&] { request_->RequireEachPatternUsed(); });
  }
  if (!CopyTableOf(source).empty()) ChooseOwnOrFirstCopies(combined.any_strict);
}

void Loader::ChooseOwnOrFirstCopies(bool is_strict) {
  const auto& chosen = dynamic_cast<const ChosenCopies&>(*requested_);
  std::vector<TensorRead> reads = request_->to_host().pieces;
  reads.insert(reads.end(), request_->to_device().pieces.begin(),
               request_->to_device().pieces.end());
  std::set<std::string> objects;
  for (const LoadRequest::Object& object : request_->objects()) {
    objects.insert(chosen.objects()[object.stored].name);
  }
  CopyChoice choice = chosen.choice();
  choice.without_own = NamesWithoutOwnCopies(chosen, reads, objects, is_strict, context_.group());
  if (!choice.without_own.empty()) source_ = ChooseCopies(requested_, std::move(choice));
}

void Loader::ReadTensors(std::vector<uint64_t>& overflowed) {
  const LoadRequest::Reads& to_host = request_->to_host();
  const LoadRequest::Reads& to_device = request_->to_device();
  ReadOptions options{.threads = context_.thread_count(), .progress = context_.progress};
  BufferPool buffers;
  const auto read = [&](std::span<const TensorRead> reads, std::span<const DType> dtypes) {
    if (!request_->casts()) {
      source_->Read(reads, options);
      return;
    }
    ReadCasting(*source_, reads, dtypes, options, buffers, [&](size_t index) {
      const size_t tensor = reads[index].tensor;
      std::atomic_ref(overflowed[tensor / 64]).fetch_or(uint64_t{1} << tensor % 64);
    });
  };
  if (to_device.pieces.empty()) {
    read(to_host.pieces, to_host.dtypes);
    return;
  }

  // This load takes many reads, and each would report its own progress from zero.
  ProgressMeter meter(
      std::exchange(options.progress, nullptr),
      BytesOf(to_host.pieces, to_host.dtypes) + BytesOf(to_device.pieces, to_device.dtypes));
  const auto read_counting = [&](std::span<const TensorRead> reads, std::span<const DType> dtypes) {
    read(reads, dtypes);
    meter.Add(BytesOf(reads, dtypes));
  };
  state_.device()->OrderAfterCaller();
  read_counting(to_host.pieces, to_host.dtypes);
  ReadToDevice(*state_.device(), to_device.pieces, to_device.dtypes, read_counting);
}

void Loader::Read() {
  std::vector<Value> values;
  std::vector<uint64_t> overflowed(CeilDiv(std::ssize(source_->tensors()), 64));
  context_.group().OnAll([&] {
    ReadTensors(overflowed);
    for (const LoadRequest::Object& object : request_->objects()) {
      values.push_back(source_->ReadObject(source_->objects()[object.stored].name));
    }
    source_->FinishReads({.threads = context_.thread_count()});
  });
  RefuseOverflows(std::move(overflowed));
  for (size_t i = 0; i < values.size(); ++i) {
    const LoadRequest::Object& object = request_->objects()[i];
    object.per_rank ? state_.SetPerRankObject(object.name, values[i])
                    : state_.SetObject(object.name, values[i]);
  }
}

void Loader::RefuseOverflows(std::vector<uint64_t> flags) const {
  context_.group().AllReduce(flags, Reduction::kOr);
  std::vector<std::string> names;
  for (size_t i = 0; i < source_->tensors().size(); ++i) {
    if ((flags[i / 64] >> i % 64 & 1) != 0) names.push_back(source_->tensors()[i].name);
  }
  if (names.empty()) return;
  Fail(ErrorKind::kInvalidArgument,
       "{}: some values of {} are too large for the requested dtype, and became infinite. Do not "
       "use the tensors that this load has written. Load into a dtype with a wider range, such as "
       "the stored one.",
       source_->path(), QuotedList(names));
}

}  // namespace shardkeep
