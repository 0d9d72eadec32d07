#include "tests/support/marked_checkpoints.h"

#include <map>
#include <mutex>
#include <stdexcept>

#include <fmt/core.h>

#include "ckpt/native/manifest_file.h"
#include "ckpt/prune.h"
#include "ckpt/run_directory.h"
#include "ckpt/shardkeep.h"
#include "convert/convert.h"
#include "convert/open_source.h"

namespace shardkeep::testing {
namespace {

constexpr int64_t kElements = 6;
constexpr const char* kTokenizer = "files/vocab.txt";

// Returns a source filled with `mark`. It is on a disk of its own, so that reading it does not
// count as a call of the job that exports it.
SourcePtr MarkedSource(char mark) {
  static SharedDisk disk;
  static FaultyFileSystem fs(disk);
  static std::mutex mutex;
  static std::map<char, SourcePtr> sources;
  const std::lock_guard lock(mutex);
  SourcePtr& source = sources[mark];
  if (!source) {
    const std::string path = fmt::format("/{}", mark);
    SaveMarked(mark, path, false)(QuietContext(fs));
    source = OpenCheckpoint(path, QuietContext(fs));
  }
  return source;
}

std::string ConfigWith(char mark) {
  return fmt::format(R"({{"model_type": "toy", "mark": "<{}>"}})", mark);
}

StateDict MarkedState(const std::string& bytes, const Group& group) {
  StateDict state;
  for (const char* name : {"v", "w"}) {
    state.Add(EvenSplit(Whole(name, {kElements}), 0, group.size(), group.rank()), DType::kU8,
              bytes.data());
  }
  state.SetObject("files/config.json", Value::Bytes(ConfigWith(bytes[0])));
  state.SetObject(kTokenizer, Value::Bytes(bytes));
  return state;
}

}  // namespace

Operation SaveMarked(char mark, const std::string& path, bool overwrite) {
  return [=](const Context& context) {
    const std::string bytes(kElements, mark);
    Save(MarkedState(bytes, context.group()), path, context, {.overwrite = overwrite});
  };
}

Operation ExportMarked(char mark, const std::string& path, Format format, bool overwrite,
                       bool sharded) {
  return [=, source = MarkedSource(mark)](const Context& context) {
    Convert(source, path, context,
            {.format = format,
             .max_memory_bytes = 16 * kGiB,  // The sanitizers' own memory counts as resident.
             .max_shard_bytes = sharded ? kElements : kGiB,
             .overwrite = overwrite});
  };
}

Operation GoOnMarked(char mark, const std::string& run, std::optional<int64_t> from,
                     const std::vector<int64_t>& steps) {
  return [=](const Context& context) {
    RunManager manager(run, context, {.keep_last = 1});
    StateDict nothing;
    manager.Resume(nothing, {.strict = false}, {.step = from});
    const std::string bytes(kElements, mark);
    for (const int64_t step : steps) manager.Save(step, MarkedState(bytes, context.group()));
  };
}

Operation KeepLast(int64_t count, const std::string& run) {
  return [=](const Context& context) { Prune(run, {.keep_last = count}, context); };
}

char LoadMark(const Source& source, const Context& context) {
  std::string bytes(2 * kElements, '?');
  StateDict state;
  state.Add(Whole("v", {kElements}), DType::kU8, bytes.data());
  state.Add(Whole("w", {kElements}), DType::kU8, bytes.data() + kElements);
  Load(state, source, context);
  if (source.contents().object_support != ObjectSupport::kNone) {
    bytes += source.ReadObject(kTokenizer).AsBytes();
    const std::string config = source.ReadObject("files/config.json").AsBytes();
    bytes += config.at(config.find('<') + 1);
  }
  if (bytes.find_first_not_of(bytes[0]) != std::string::npos) {
    throw std::runtime_error(fmt::format("{} is a mixture: {}", source.path(), bytes));
  }
  return bytes[0];
}

char VerifiedMark(const Source& source, const Context& context) {
  const char mark = LoadMark(source, context);
  const VerifyReport report = Verify(source, context);
  if (!report.ok()) throw Error(ErrorKind::kCorrupt, report.damage[0].message);
  return mark;
}

std::string MarkAt(FileSystem& fs, const std::string& path) {
  if (!fs.Stat(path) || IsUnfinishedSave(fs, path)) return "nothing";
  return {VerifiedMark(*OpenSource(path, QuietContext(fs)), QuietContext(fs))};
}

std::string MarksOfRun(FileSystem& fs, const std::string& run) {
  std::string marks;
  std::string latest;
  for (const int64_t step : ListSteps(fs, run)) {
    const StepInfo info = InspectStep(fs, run, step).value();
    if (info.state == StepState::kUnfinished) continue;
    if (info.state != StepState::kComplete) {
      throw std::runtime_error(
          fmt::format("{} is {}: {}", info.path, StepStateName(info.state), info.problem));
    }
    marks += MarkAt(fs, latest = info.path);
  }
  if (!marks.empty() && OpenCheckpoint(run, QuietContext(fs))->path() != latest) {
    throw std::runtime_error("the run does not open as " + latest);
  }
  return marks;
}

MemoryDisk After(const MemoryDisk& disk, const Operation& operation, int ranks) {
  SharedDisk shared(disk);
  if (const auto error = RunJob(shared, operation, {.ranks = ranks})) throw Error(*error);
  return shared.Snapshot();
}

MemoryDisk KilledAfter(const MemoryDisk& disk, const Operation& operation, std::string_view call,
                       std::string_view end, int ranks) {
  SharedDisk shared(disk);
  bool passed = false;
  const auto kill = [&](int rank, const Call& now) {
    if (rank != 0) return Fault::kNone;
    if (passed) return Fault::kKill;
    passed = now.name == call && now.path.ends_with(end);
    return Fault::kNone;
  };
  if (!RunJob(shared, operation, {.ranks = ranks, .hook = kill})) {
    throw std::logic_error("the operation was not killed");
  }
  return shared.Snapshot();
}

MemoryDisk Settled(const MemoryDisk& disk) {
  return disk.AfterPowerCut(std::vector<bool>(disk.unsynced_changes().size(), true),
                            [] { return MemoryDisk::Data::kKept; });
}

}  // namespace shardkeep::testing
