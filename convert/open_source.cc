#include "convert/open_source.h"

#include <algorithm>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/digest/crc64.h"
#include "ckpt/io/file_util.h"
#include "ckpt/io/path.h"
#include "ckpt/model/tiling.h"
#include "ckpt/open.h"
#include "ckpt/same_checkpoint.h"
#include "ckpt/stream/stream.h"
#include "convert/dcp/dcp_source.h"
#include "convert/deepspeed/deepspeed.h"
#include "convert/directory_formats.h"
#include "convert/hdf5/hdf5.h"
#include "convert/hf/file_names.h"
#include "convert/hf/hf_directory.h"
#include "convert/path_hints.h"
#include "convert/recognize.h"
#include "convert/safetensors/safetensors_source.h"
#include "convert/torch/torch_file.h"
#include "convert/torch/torch_source.h"

namespace shardkeep {
namespace {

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

SourcePtr OpenForeign(const std::string& path, const Context& context) {
  FileSystem& fs = context.fs();
  const std::optional<FileInfo> info = fs.Stat(path);
  if (!info && IsFile(fs, PlainPath(path))) return OpenFile(PlainPath(path), context);
  if (!info) Fail(ErrorKind::kNotFound, "{}: no such file or directory. Check the path.", path);
  if (!info->is_directory()) return OpenFile(path, context);
  const std::string directory = ResolveHubFolder(fs, path);
  const DirectoryFormat* format = FindDirectoryFormat(fs, directory);
  if (format == nullptr) FailNoCheckpoint(fs, directory);
  // transformers' Trainer writes both.
  if (format->open != OpenDeepSpeed && IsDeepSpeedDirectory(fs, directory)) {
    context.Note(
        fmt::format("{}: reading the {} checkpoint. For DeepSpeed's, give its tag's directory.",
                    directory, format->name));
  }
  return format->open(directory, context);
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

}  // namespace shardkeep
