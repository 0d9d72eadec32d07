#include "convert/open_source.h"

#include <algorithm>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/digest/crc64.h"
#include "ckpt/io/file_util.h"
#include "ckpt/io/path.h"
#include "ckpt/io/url.h"
#include "ckpt/model/tiling.h"
#include "ckpt/native/format/file_names.h"
#include "ckpt/native/same_checkpoint.h"
#include "ckpt/open.h"
#include "ckpt/run/step_search.h"
#include "ckpt/run_directory.h"
#include "ckpt/stream/stream.h"
#include "convert/dcp/dcp_source.h"
#include "convert/deepspeed/deepspeed.h"
#include "convert/directory_formats.h"
#include "convert/hdf5/hdf5.h"
#include "convert/hf/file_names.h"
#include "convert/hf/hf_directory.h"
#include "convert/other_checkpoints.h"
#include "convert/partiality.h"
#include "convert/path_hints.h"
#include "convert/recognize.h"
#include "convert/run_steps.h"
#include "convert/safetensors/safetensors_source.h"
#include "convert/torch/torch_file.h"
#include "convert/torch/torch_source.h"
#include "convert/transform/partial.h"

namespace shardkeep {
namespace {

SourcePtr OpenByContents(const std::string& path, const Context& context) {
  FileSystem& fs = context.fs();
  const std::unique_ptr<ReadableFile> file = fs.OpenForRead(path);
  const std::string start = ReadStart(*file, kSignatureBytes);
  const std::string name = AsciiLower(BaseName(path));
  if (name.ends_with(".distcp")) {
    Fail(ErrorKind::kInvalidArgument,
         "{}: this is one file of a distributed checkpoint. Give its directory, {}.", path,
         Quoted(ParentPath(path)));
  }
  if (LooksLikeSafetensors(start)) return OpenSafetensors(fs, path);
  if (LooksLikeTorchFile(start)) return OpenTorch(path, context);
  if (IsHdf5File(*file)) return OpenHdf5(path, context);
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
  if (name.ends_with(".pt") || name.ends_with(".pth") || IsTrainersTorchName(name))
    return OpenTorch(path, context);
  if (!name.ends_with(".bin") && HasCheckpointExtension(name) && !start.empty() &&
      start.find_first_not_of('\0') == std::string::npos) {
    Fail(ErrorKind::kCorrupt,
         "{}: the file starts with zeros, as a crash or a failed copy can leave it. Copy it again.",
         path);
  }
  const std::optional<std::string> impostor = DescribeImpostor(start);
  Fail(impostor && HasCheckpointExtension(name) ? ErrorKind::kCorrupt : ErrorKind::kUnsupported,
       "{}: {}", path,
       impostor.value_or("this is not a checkpoint in any format that Shardkeep "
                         "reads. docs/converting.md lists them."));
}

SourcePtr OpenFile(const std::string& path, const Context& context) {
  SourcePtr source = OpenByContents(path, context);
  std::optional<Partiality> partiality = FindPartiality(context.fs(), *source);
  return WithPartiality(std::move(source), std::move(partiality));
}

SourcePtr OpenForeign(const std::string& path, const Context& context, const OpenOptions& options) {
  FileSystem& fs = context.fs();
  const std::optional<FileInfo> info = fs.Stat(path);
  if (!info && IsFile(fs, PlainPath(path))) return OpenFile(PlainPath(path), context);
  if (!info) Fail(ErrorKind::kNotFound, "{}: no such file or directory. Check the path.", path);
  if (!info->is_directory()) return OpenFile(path, context);
  const std::string directory = ResolveHubFolder(fs, path);
  const DirectoryFormat* format = FindDirectoryFormat(fs, directory);
  if (format == nullptr) FailNoCheckpoint(fs, directory);
  // transformers' Trainer writes both.
  if (options.note_other_formats && format->open != OpenDeepSpeed &&
      IsDeepSpeedDirectory(fs, directory)) {
    context.Note(
        fmt::format("{}: reading the {} checkpoint. For DeepSpeed's, give its tag's directory.",
                    directory, format->name));
  }
  return format->open(directory, context);
}

// Returns the newest step of a native run if another tool wrote that step, and else an empty path.
// Throws Error (kCorrupt) if the newest finished step is damaged.
std::string ForeignNewestStep(FileSystem& fs, const std::string& run) {
  const std::optional<RunSteps> steps = FindRunSteps(fs, run);
  if (!steps || steps->newest.empty()) return "";
  const std::optional<StepInfo> info =
      InspectStep(fs, run, ParseStepName(BaseName(steps->newest)).value(), {});
  if (info && info->state == StepState::kDamaged) {
    Fail(ErrorKind::kCorrupt,
         "{}: its newest finished step, {}, is damaged: {} To read an earlier step instead, give "
         "that step's directory.",
         run, Quoted(info->path), info->problem);
  }
  return info && info->state == StepState::kForeign ? info->path : "";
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

SourcePtr OpenSource(const std::string& path, const Context& context, const OpenOptions& options) {
  const Group group = context.group();
  RequireSamePath(path, group);
  if (path.empty()) Fail(ErrorKind::kInvalidArgument, "the path to open is empty.");
  const std::string native = group.OnRoot([&] {
    RefuseUrl(context.fs(), path);
    if (!IsNativePath(context.fs(), path)) return "";
    if (options.note_other_formats && !IsTrainersDirectory(context.fs(), path) &&
        std::ranges::any_of(context.fs().List(path), IsHfWeightsName)) {
      context.Note(path +
                   ": reading the native checkpoint, and not the Hugging Face weights beside it.");
    }
    return "native";
  });
  if (!native.empty()) {
    const std::string step = group.OnRoot(
        [&] { return options.accept_older_step ? "" : ForeignNewestStep(context.fs(), path); });
    return step.empty() ? OpenCheckpoint(path, context) : OpenSource(step, context, options);
  }
  SourcePtr source;
  uint64_t fingerprint = 0;
  group.OnAll([&] {
    source = OpenForeign(path, context, options);
    if (group.size() > 1) fingerprint = Fingerprint(*source);
  });
  if (!group.AllEqual(fingerprint)) {
    Fail(ErrorKind::kReplaced,
         "{}: the ranks see different files here. Use storage that they share.", path);
  }
  return source;
}

}  // namespace shardkeep
