#include "convert/open_source.h"

#include <algorithm>
#include <array>
#include <vector>

#include "ckpt/agreement.h"
#include "ckpt/base/archive.h"
#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/digest/crc64.h"
#include "ckpt/io/file_util.h"
#include "ckpt/io/path.h"
#include "ckpt/model/tiling.h"
#include "ckpt/open.h"
#include "ckpt/run_directory.h"
#include "ckpt/stream/stream.h"
#include "convert/dcp/dcp_source.h"
#include "convert/deepspeed/deepspeed.h"
#include "convert/hdf5/hdf5.h"
#include "convert/hf/file_names.h"
#include "convert/hf/hf_directory.h"
#include "convert/megatron/megatron.h"
#include "convert/recognize.h"
#include "convert/safetensors/safetensors_source.h"
#include "convert/torch/torch_file.h"
#include "convert/torch/torch_source.h"

namespace shardkeep {
namespace {

struct DirectoryFormat {
  std::string_view name;
  bool (*matches)(FileSystem&, const std::string&);
  SourcePtr (*open)(const std::string&, const Context&);
};

// The first that matches is read. Megatron's are distributed checkpoints with more to them.
constexpr auto kDirectoryFormats = std::to_array<DirectoryFormat>({
    {"Hugging Face", IsHfDirectory, OpenHfDirectory},
    {"Megatron", IsMegatronDirectory, OpenMegatron},
    {"DeepSpeed", IsDeepSpeedDirectory, OpenDeepSpeed},
    {"DCP", IsDcpDirectory, OpenDcp},
});

// For a hint, so a path that cannot be read is none.
bool SeemsCheckpointDirectory(FileSystem& fs, const std::string& path) {
  try {
    return IsDirectory(fs, path) &&
           (IsNativePath(fs, path) ||
            std::ranges::any_of(kDirectoryFormats,
                                [&](const auto& format) { return format.matches(fs, path); }));
  } catch (const Error&) {
    return false;
  }
}

bool HasCheckpointExtension(const std::string& name) {
  return std::ranges::any_of(
      std::array{".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".h5", ".hdf5"},
      [&](const char* extension) { return AsciiLower(name).ends_with(extension); });
}

// The directory of the checkpoint that `path` lies inside, if there is one.
std::optional<std::string> FindEnclosing(FileSystem& fs, const std::string& path) {
  constexpr int kMostLevels = 3;  // As from a parameter's file in a universal checkpoint.
  std::string directory = PlainPath(path);
  for (int level = 0; level < kMostLevels; ++level) {
    const bool is_named = directory != "." && BaseName(directory) != "..";
    directory = is_named ? ParentPath(directory) : PlainPath(JoinPath(directory, ".."));
    if (SeemsCheckpointDirectory(fs, directory)) return directory;
  }
  return std::nullopt;
}

SourcePtr OpenTorchPart(const std::string& path, const Context& context) {
  const std::string name = BaseName(path);
  if (name.ends_with(".distcp")) {
    Fail(ErrorKind::kInvalidArgument,
         "{}: this is one file of a distributed checkpoint. Give its directory, {}.", path,
         Quoted(ParentPath(path)));
  }
  const bool is_share = name.ends_with("_states.pt") || name == "model_optim_rng.pt" ||
                        name == "distrib_optim.pt" || name == "common.pt" ||
                        name.starts_with("pytorch_model-");
  if (const auto whole = is_share ? FindEnclosing(context.fs(), path) : std::nullopt) {
    context.Note(
        fmt::format("warning: {} is only one file of a checkpoint, and is read as it lies. For all "
                    "of it, give the directory {}.",
                    path, Quoted(*whole)));
  }
  return OpenTorch(path, context);
}

SourcePtr OpenFile(const std::string& path, const Context& context) {
  FileSystem& fs = context.fs();
  const std::unique_ptr<ReadableFile> file = fs.OpenForRead(path);
  const std::string start = ReadStart(*file);
  if (LooksLikeSafetensors(start)) return OpenSafetensors(fs, path);
  if (LooksLikeTorchFile(start)) return OpenTorchPart(path, context);
  if (IsHdf5File(*file)) return OpenHdf5(path, context);
  const std::string name = AsciiLower(BaseName(path));
  if (name == kDcpMetadataName || name.starts_with("latest")) {
    if (const auto whole = FindEnclosing(fs, path)) {
      Fail(ErrorKind::kInvalidArgument,
           "{}: this is one file of a checkpoint. Give its directory, {}.", path, Quoted(*whole));
    }
  }
  if (const auto other = DescribeUnsupported(start))
    Fail(ErrorKind::kUnsupported, "{}: {}", path, *other);
  // By its name it should be one, so it counts as damaged, and the reader can say how.
  if (name.ends_with(".safetensors")) return OpenSafetensors(fs, path);
  if (name.ends_with(".pt") || name.ends_with(".pth")) return OpenTorch(path, context);
  const std::optional<std::string> impostor = DescribeImpostor(start);
  Fail(impostor && HasCheckpointExtension(name) ? ErrorKind::kCorrupt : ErrorKind::kUnsupported,
       "{}: {}", path,
       impostor.value_or("this is not a checkpoint in any format that Shardkeep "
                         "reads. docs/converting.md lists them."));
}

void FindCandidates(FileSystem& fs, const std::string& directory, int levels,
                    std::vector<std::string>& found) {
  constexpr size_t kMostToTry = 200;
  std::vector<std::string> names;
  UnlessOutOfReach([&] { names = fs.List(directory); });
  std::erase_if(names, [](const std::string& name) { return name.starts_with('.'); });
  names.resize(std::min(names.size(), kMostToTry));
  for (const std::string& name : names) {
    const std::string path = JoinPath(directory, name);
    if (HasCheckpointExtension(name) || SeemsCheckpointDirectory(fs, path)) found.push_back(path);
  }
  for (const std::string& name : names) {
    const std::string path = JoinPath(directory, name);
    if (levels > 1 && found.empty())
      UnlessOutOfReach([&] {
        if (IsDirectory(fs, path)) FindCandidates(fs, path, levels - 1, found);
      });
  }
}

[[noreturn]] void FailNoCheckpoint(FileSystem& fs, const std::string& directory) {
  const std::vector<std::string> names = fs.List(directory);
  if (std::ranges::count(names, "_CHECKPOINT_METADATA") > 0) {
    Fail(
        ErrorKind::kUnsupported,
        "{}: this is an Orbax checkpoint, which Shardkeep does not read. Export it as safetensors.",
        directory);
  }
  const std::optional<std::string> whole = FindEnclosing(fs, directory);
  const std::string name = BaseName(fs.RealPath(directory));
  if (whole && (name.starts_with("mp_rank_") || name == "zero" ||
                BaseName(ParentPath(fs.RealPath(directory))) == "zero")) {
    Fail(ErrorKind::kNotFound, "{}: this directory is only a part of a checkpoint. Give {}.",
         directory, Quoted(*whole));
  }
  std::vector<std::string> candidates;
  FindCandidates(fs, directory, 2, candidates);
  if (!candidates.empty()) {
    Fail(ErrorKind::kNotFound, "{}: this directory is no checkpoint itself. Try what it holds: {}.",
         directory, QuotedList(candidates));
  }
  if (IsFile(fs, JoinPath(directory, kHfConfigName))) {
    Fail(ErrorKind::kCorrupt, "{}: the file is missing, and so is an index. Download the weights.",
         JoinPath(directory, kHfWeightsName));
  }
  Fail(
      ErrorKind::kNotFound, "{}: {}. {}", directory,
      names.empty() ? "the directory is empty"
                    : "this is no checkpoint: it has no manifest, model.safetensors, .metadata or "
                      "rank's files",
      whole ? fmt::format("It lies inside the checkpoint {}.", Quoted(*whole)) : "Check the path.");
}

SourcePtr OpenForeign(const std::string& path, const Context& context) {
  FileSystem& fs = context.fs();
  const std::optional<FileInfo> info = fs.Stat(path);
  if (!info) Fail(ErrorKind::kNotFound, "{}: no such file or directory. Check the path.", path);
  if (!info->is_directory()) return OpenFile(path, context);
  const std::string directory = ResolveHubFolder(fs, path);
  const auto* format = std::ranges::find_if(
      kDirectoryFormats, [&](const auto& each) { return each.matches(fs, directory); });
  if (format == kDirectoryFormats.end()) FailNoCheckpoint(fs, directory);
  // transformers' Trainer writes both.
  if (format->open != OpenDeepSpeed && IsDeepSpeedDirectory(fs, directory)) {
    context.Note(
        fmt::format("{}: reading the {} checkpoint. For DeepSpeed's, give its tag's directory.",
                    directory, format->name));
  }
  return format->open(directory, context);
}

// Weights that have Hugging Face's names are checked with their directory.
bool IsCheckpointFileName(const std::string& name, bool in_hf_directory) {
  if (in_hf_directory)
    return name.ends_with(".pt") || name.ends_with(".pth") || name.ends_with(".ckpt");
  return HasCheckpointExtension(name) && !name.ends_with(".bin");
}

// transformers' Trainer keeps steps in a model's directory, and in each step a model, the
// optimizer's file or DeepSpeed's tag.
void AddCheckpointsIn(const std::string& directory, int levels, const Context& context,
                      std::vector<std::string>& paths) {
  FileSystem& fs = context.fs();
  const bool is_hf = IsHfDirectory(fs, directory);
  if (IsNativePath(fs, directory) || IsMegatronIteration(fs, directory) ||
      IsDeepSpeedTag(fs, directory) || (!is_hf && IsDcpDirectory(fs, directory))) {
    paths.push_back(directory);
    return;
  }
  if (is_hf) paths.push_back(directory);
  const bool is_megatron = IsMegatronDirectory(fs, directory);
  const bool is_run = is_megatron || IsDeepSpeedDirectory(fs, directory);
  if (is_run) {
    for (const std::string& name : is_megatron ? ListMegatronIterations(directory, context)
                                               : ListDeepSpeedTags(directory, context))
      paths.push_back(JoinPath(directory, name));
  }
  std::vector<std::string> names = fs.List(directory);
  std::ranges::sort(names, NaturalLess);
  for (const std::string& name : names) {
    const std::string path = JoinPath(directory, name);
    if (name.starts_with('.')) continue;
    if (IsCheckpointFileName(name, is_hf) && IsFile(fs, path)) {
      paths.push_back(path);
    } else if (!is_run && levels > 0 && SeemsCheckpointDirectory(fs, path)) {
      AddCheckpointsIn(path, levels - 1, context, paths);
    }
  }
}

// Enough to tell a stale copy on one host from the others, without reading it all.
uint64_t Fingerprint(const Source& source) {
  constexpr size_t kSamples = 16;
  std::string summary;
  for (const StoredFile& file : source.contents().files)
    summary += file.path + std::to_string(file.size_bytes);
  for (size_t i = 0; i < source.tensors().size(); ++i) {
    const TensorInfo& tensor = source.tensors()[i];
    summary += tensor.name + FormatType(tensor);
    const Tiling tiles(WholeBox(tensor.shape), tensor.dtype, kKiB);
    if (i % (source.tensors().size() / kSamples + 1) != 0 || tiles.size() == 0) continue;
    try {
      summary += ReadBox(source, i, tiles[0]);
    } catch (const Error& error) {
      // Whatever needs those bytes will say so, and a verification goes on to the rest.
      if (error.kind() != ErrorKind::kCorrupt) throw;
    }
  }
  return Crc64(AsBytes(summary));
}

}  // namespace

SourcePtr OpenSource(const std::string& path, const Context& context) {
  const Group group = context.group();
  RequireSamePath(path, group);
  if (path.empty()) Fail(ErrorKind::kInvalidArgument, "the path to open is empty.");
  const std::string native = group.OnRoot([&] {
    if (!IsNativePath(context.fs(), path)) return "";
    if (std::ranges::any_of(context.fs().List(path), IsHfWeightsName)) {
      context.Note(path +
                   ": reading the native checkpoint, and not the Hugging Face weights beside it.");
    }
    return "native";
  });
  if (!native.empty()) return OpenCheckpoint(path, context);
  SourcePtr source;
  uint64_t fingerprint = 0;
  group.OnAll([&] {
    source = OpenForeign(path, context);
    if (group.size() > 1) fingerprint = Fingerprint(*source);
  });
  if (!group.AllEqual(fingerprint)) {
    Fail(ErrorKind::kReplaced,
         "{}: the ranks see different files here. Use storage that they share.", path);
  }
  return source;
}

std::vector<std::string> ListCheckpoints(const std::string& run, const Context& context) {
  std::vector<std::string> paths = ListStepPaths(run, context);
  if (!paths.empty()) return paths;
  const std::string found = context.group().OnRoot([&] {
    if (IsDirectory(context.fs(), run)) AddCheckpointsIn(run, 2, context, paths);
    return Encode(paths);
  });
  Decode(found, paths);
  return paths;
}

}  // namespace shardkeep
