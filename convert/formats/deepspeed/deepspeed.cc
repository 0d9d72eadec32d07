#include "convert/formats/deepspeed/deepspeed.h"

#include <algorithm>
#include <cctype>
#include <optional>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/io/file_util.h"
#include "ckpt/io/network.h"
#include "ckpt/io/path.h"
#include "convert/containers/signatures.h"
#include "convert/formats/dcp/dcp_source.h"
#include "convert/formats/deepspeed/readers.h"
#include "convert/formats/deepspeed/small_state.h"
#include "convert/formats/driver.h"
#include "convert/formats/hf/file_names.h"

namespace shardkeep {
namespace deepspeed {
namespace {

bool Has(FileSystem& fs, const std::string& directory, std::string_view name) {
  return IsFile(fs, JoinPath(directory, name));
}

bool HasLatestFile(FileSystem& fs, const std::string& path) {
  return Has(fs, path, kLatestName) || Has(fs, path, kLatestUniversalName);
}

bool IsTag(FileSystem& fs, const std::string& path) {
  bool is_tag = false;
  UnlessOutOfReach([&] {
    is_tag = IsDirectory(fs, path) &&
             (TagListing(fs.List(path)).IsTag() || Has(fs, path, kUniversalStateName));
  });
  return is_tag;
}

// Returns the universal checkpoint that `path` lies in, if `path` is its folder "zero" or the
// folder of one of its parameters.
std::optional<std::string> TagAbove(FileSystem& fs, const std::string& path) {
  const bool is_parameter = Has(fs, path, "fp32.pt");
  if (!is_parameter && !Has(fs, path, BaseName(kUniversalStateName))) return std::nullopt;
  const std::string folder = is_parameter ? ParentPath(fs.RealPath(path)) : fs.RealPath(path);
  if (BaseName(folder) != kUniversalFolder) return std::nullopt;
  return ParentPath(folder);
}

void CheckLayout(const Tag& tag) {
  const TagListing& listing = tag.listing();
  if (!listing.unsupported.empty()) {
    Fail(
        ErrorKind::kUnsupported,
        "{}: Shardkeep does not read this DeepSpeed checkpoint, as {}. Export the weights "
        "from a running job, or for a pipeline, convert it with DeepSpeed's ds_to_universal first.",
        tag.path(), listing.unsupported);
  }
  if ((!listing.optimizers.empty() && !listing.bf16_optimizers.empty()) ||
      (!listing.models.empty() && !listing.partitioned_models.empty())) {
    Fail(ErrorKind::kCorrupt,
         "{}: the files are from different saves or runs, as their names are those of several "
         "dtypes or ZeRO stages. Remove those of the older save.",
         tag.path());
  }
}

void ReadModelRanks(const Tag& tag) {
  CheckLayout(tag);
  const bool has_optimizer_files =
      !tag.listing().optimizers.empty() || !tag.listing().bf16_optimizers.empty();
  int64_t count = std::max<int64_t>(tag.listing().ModelRankCount(), 1);
  std::optional<int64_t> first_step;
  for (int64_t rank = 0; rank < count; ++rank) {
    ModelStates states = LoadModelStates(tag, rank);
    const std::optional<int64_t> step = IntOf(FindField(states.file.root, "global_steps"));
    if (rank == 0) first_step = step;
    if (step != first_step) FailMixed(states.file.path, ModelFileName(0), "global_steps differs");
    count = std::max(count, states.ModelRankCount());
    const std::string prefix = count > 1 ? fmt::format("mp_rank_{:02}.", rank) : "";
    if (has_optimizer_files || !states.groups.empty()) {
      ReadZero(tag, prefix, states);
    } else {
      ReadUnpartitioned(tag, prefix, states);
    }
    AddEngineState(tag.assembly(), prefix, states.file);
  }
  if (count == 1) return;
  tag.assembly().context().Note(fmt::format(
      "{}: the model is cut over {} model-parallel ranks, and the files do not say how. Whole "
      "tensors are left out, and each rank's slices stand under 'mp_rank_<number>.'.",
      tag.path(), count));
}

// Opens the tag named `folder` in `directory`. `folder` is empty if `directory` is the tag itself.
SourcePtr OpenTag(const std::string& path, const std::string& directory, const std::string& folder,
                  const Context& context) {
  FileSystem& fs = context.fs();
  const std::string tag_path = folder.empty() ? directory : JoinPath(directory, folder);
  if (!IsDirectory(fs, tag_path)) {
    throw Incomplete(fmt::format(
        "{}: the directory is missing, although the run names it as its latest save. Copy it too.",
        Printable(tag_path)));
  }
  const bool is_universal = TagListing(fs.List(tag_path)).IsUniversal();
  Assembly assembly(context, is_universal ? "deepspeed-universal" : "deepspeed", path, directory);
  const Tag tag(assembly, folder);
  is_universal ? ReadUniversal(tag) : ReadModelRanks(tag);
  assembly.AddSideFiles(Has(fs, tag_path, kHfConfigName) ? folder : "");
  return std::move(assembly).Finish();
}

// Opens the tag at `path`, with side files from the directory above it if they are there. Hugging
// Face's Trainer keeps the configuration and the tokenizer beside the tag.
SourcePtr OpenGivenTag(const std::string& path, const Context& context) {
  FileSystem& fs = context.fs();
  const std::string real = fs.RealPath(path);
  const std::string run = ParentPath(real);
  bool use_run = false;
  UnlessOutOfReach([&] {
    use_run = !Has(fs, path, kHfConfigName) && Has(fs, run, kHfConfigName) &&
              (HasLatestFile(fs, run) || Has(fs, run, "trainer_state.json"));
  });
  return use_run ? OpenTag(path, run, BaseName(real), context) : OpenTag(path, path, "", context);
}

std::optional<std::string> ReadLatest(FileSystem& fs, const std::string& run,
                                      std::string_view name) {
  constexpr int64_t kMaxBytes = 1024;
  if (!Has(fs, run, name)) return std::nullopt;
  const std::string path = JoinPath(run, name);
  const std::string text = ReadStart(*fs.OpenForRead(path), kMaxBytes);
  const std::string tag(Trimmed(text));
  if (!tag.empty() && std::ssize(text) < kMaxBytes && Printable(tag) == tag && StaysInside(tag) &&
      !tag.starts_with('<')) {
    return PlainPath(tag);
  }
  Fail(ErrorKind::kCorrupt, "{}: {} Give the directory of one save instead.", path,
       DescribeFailedDownload(text).value_or(
           "this should name a directory beside it, and does not."));
}

std::optional<std::string> LatestTag(FileSystem& fs, const std::string& run) {
  std::optional<std::string> latest = ReadLatest(fs, run, kLatestName);
  return latest ? latest : ReadLatest(fs, run, kLatestUniversalName);
}

// Returns `tag` without its digits. Tags that differ only in their numbers form a series, whose
// order is known.
std::string SeriesOf(std::string tag) {
  std::erase_if(tag, [](unsigned char c) { return std::isdigit(c) != 0; });
  return tag;
}

// Returns the directories in `run` that are tags, or that are named like the `latest` one, newest
// first.
std::vector<std::string> ListTags(FileSystem& fs, const std::string& run,
                                  const std::optional<std::string>& latest) {
  std::vector<std::string> tags;
  for (const std::string& name : fs.List(run)) {
    const std::string path = JoinPath(run, name);
    if (name.starts_with('.') || !IsDirectory(fs, path)) continue;
    if (SeriesOf(name) == SeriesOf(latest.value_or("global_step")) || IsTag(fs, path))
      tags.push_back(name);
  }
  std::ranges::sort(tags, [](const auto& a, const auto& b) { return NaturalLess(b, a); });
  return tags;
}

bool IsOneSeries(const std::vector<std::string>& tags) {
  return !tags.empty() && std::ranges::all_of(tags, [&](const std::string& tag) {
    return SeriesOf(tag) == SeriesOf(tags[0]);
  });
}

std::string NewestTag(const std::string& run, const std::vector<std::string>& tags) {
  if (IsOneSeries(tags)) return tags[0];
  Fail(ErrorKind::kInvalidArgument,
       "{}: there is no file 'latest' to say which save to read. Give one of them: {}.", run,
       QuotedList(tags));
}

bool IsUnfinished(FileSystem& fs, const std::string& run, const std::string& tag) {
  try {
    OpenTag(run, run, tag, QuietContext(fs));
    return false;
  } catch (const Error& error) {
    return error.kind() == ErrorKind::kCorrupt;
  }
}

SourcePtr OpenRun(const std::string& run, const Context& context) {
  FileSystem& fs = context.fs();
  const std::optional<std::string> latest = LatestTag(fs, run);
  const std::vector<std::string> tags = ListTags(fs, run, latest);
  const std::string wanted = latest ? *latest : NewestTag(run, tags);
  std::vector<std::string> older;
  std::vector<std::string> passed_over;
  for (const std::string& tag : tags) {
    if (tag == wanted) continue;
    const bool is_older = SeriesOf(tag) == SeriesOf(wanted) && NaturalLess(tag, wanted);
    (is_older ? older : passed_over).push_back(tag);
  }
  try {
    SourcePtr source = OpenTag(run, run, wanted, context);
    if (!passed_over.empty()) {
      context.Note(fmt::format(
          "{}: reading {}. These may be newer or unfinished, but are not named as the latest: {}",
          run, Quoted(wanted), QuotedList(passed_over)));
    }
    return source;
  } catch (const Incomplete& error) {
    const auto complete = std::ranges::find_if(
        older, [&](const std::string& tag) { return !IsUnfinished(fs, run, tag); });
    if (complete == older.end()) throw;
    FailBecause(error, "{} To read the newest complete save before it, give {}.", error.message(),
                Printable(JoinPath(run, *complete)));
  }
}

}  // namespace
}  // namespace deepspeed

bool IsDeepSpeedTag(FileSystem& fs, const std::string& path) { return deepspeed::IsTag(fs, path); }

std::optional<std::string> LatestDeepSpeedTag(FileSystem& fs, const std::string& run) {
  if (std::optional<std::string> latest = deepspeed::LatestTag(fs, run)) return latest;
  const std::vector<std::string> tags = deepspeed::ListTags(fs, run, std::nullopt);
  return deepspeed::IsOneSeries(tags) ? std::optional(tags[0]) : std::nullopt;
}

std::vector<std::string> ListDeepSpeedTags(const std::string& run, const Context& context) {
  using namespace deepspeed;
  const std::optional<std::string> latest = LatestTag(context.fs(), run);
  std::vector<std::string> tags = ListTags(context.fs(), run, latest);
  std::erase_if(tags, [&](const std::string& tag) {
    const bool is_newer = latest && SeriesOf(tag) == SeriesOf(*latest) && NaturalLess(*latest, tag);
    if (!is_newer || !IsUnfinished(context.fs(), run, tag)) return false;
    context.Note(fmt::format("passed over {}: its save has not finished.", JoinPath(run, tag)));
    return true;
  });
  std::ranges::reverse(tags);
  return tags;
}

bool IsDeepSpeedDirectory(FileSystem& fs, const std::string& path) {
  constexpr size_t kMostToTry = 200;
  if (!IsDirectory(fs, path)) return false;
  if (deepspeed::HasLatestFile(fs, path) || deepspeed::IsTag(fs, path) ||
      deepspeed::TagAbove(fs, path)) {
    return true;
  }
  std::vector<std::string> names = fs.List(path);
  names.resize(std::min(names.size(), kMostToTry));
  // In another format's directory, most of the entries are files, which are ruled out together.
  ForEachFile(std::ssize(names), [&](int64_t i) {
    UnlessOutOfReach([&] {
      if (names[i].starts_with('.') || IsFile(fs, JoinPath(path, names[i]))) names[i].clear();
    });
  });
  return std::ranges::any_of(names, [&](const std::string& name) {
    return !name.empty() && deepspeed::IsTag(fs, JoinPath(path, name));
  });
}

SourcePtr OpenDeepSpeed(const std::string& path, const Context& context) {
  if (const std::optional<std::string> tag = deepspeed::TagAbove(context.fs(), path)) {
    Fail(
        ErrorKind::kNotFound,
        "{}: this is only a part of a DeepSpeed universal checkpoint. Try the directory above: {}.",
        path, Quoted(*tag));
  }
  if (deepspeed::IsTag(context.fs(), path)) return deepspeed::OpenGivenTag(path, context);
  return deepspeed::OpenRun(path, context);
}

bool IsStepEntry(const std::string& name) {
  return IsDcpFileName(name) || name.starts_with("mp_rank_") || name.ends_with("_states.pt") ||
         name == deepspeed::kUniversalFolder;
}

}  // namespace shardkeep
