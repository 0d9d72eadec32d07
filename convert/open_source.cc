#include "convert/open_source.h"

#include <algorithm>
#include <vector>

#include "ckpt/agreement.h"
#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/digest/crc64.h"
#include "ckpt/io/file_util.h"
#include "ckpt/io/path.h"
#include "ckpt/model/tiling.h"
#include "ckpt/open.h"
#include "convert/hf/file_names.h"
#include "convert/hf/hf_directory.h"
#include "convert/recognize.h"
#include "convert/safetensors/safetensors_source.h"

namespace shardkeep {
namespace {

SourcePtr OpenFile(FileSystem& fs, const std::string& path) {
  const std::string start = ReadStart(*fs.OpenForRead(path));
  if (LooksLikeSafetensors(start)) return OpenSafetensors(fs, path);
  if (const auto other = DescribeUnsupported(start))
    Fail(ErrorKind::kUnsupported, "{}: {}", path, *other);
  // By its name it should be one, so it counts as damaged, and the reader can say how.
  if (AsciiLower(path).ends_with(".safetensors")) return OpenSafetensors(fs, path);
  Fail(ErrorKind::kUnsupported, "{}: {}", path,
       DescribeImpostor(start).value_or("this is not a checkpoint in any format that Shardkeep "
                                        "reads: its own, safetensors or Hugging Face."));
}

bool SeemsCheckpoint(FileSystem& fs, const std::string& path) {
  try {
    return path.ends_with(".safetensors") || IsNativePath(fs, path) || IsHfDirectory(fs, path);
  } catch (const Error&) {
    return false;  // This only serves a hint.
  }
}

[[noreturn]] void FailNoCheckpoint(FileSystem& fs, const std::string& directory) {
  constexpr size_t kMostToTry = 200;
  const std::vector<std::string> names = fs.List(directory);
  std::vector<std::string> candidates;
  for (size_t i = 0; i < std::min(names.size(), kMostToTry); ++i) {
    const std::string path = JoinPath(directory, names[i]);
    if (names[i].starts_with("pytorch_model") || names[i] == ".metadata") {
      Fail(ErrorKind::kUnsupported,
           "{}: the weights are in a PyTorch format, and this version reads only safetensors. Save "
           "the model again with safetensors.",
           directory);
    }
    if (!names[i].starts_with('.') && SeemsCheckpoint(fs, path)) candidates.push_back(path);
  }
  if (!candidates.empty()) {
    Fail(ErrorKind::kNotFound, "{}: this directory is no checkpoint itself. Try what it holds: {}.",
         directory, QuotedList(candidates));
  }
  if (IsFile(fs, JoinPath(directory, kHfConfigName))) {
    Fail(ErrorKind::kCorrupt, "{}: the file is missing, and so is an index. Download the weights.",
         JoinPath(directory, kHfWeightsName));
  }
  Fail(ErrorKind::kNotFound, "{}: {}. Check the path.", directory,
       names.empty() ? "the directory is empty"
                     : "this is no checkpoint: it has neither a manifest nor a model.safetensors");
}

SourcePtr OpenForeign(const std::string& path, const Context& context) {
  FileSystem& fs = context.fs();
  const std::optional<FileInfo> info = fs.Stat(path);
  if (!info) Fail(ErrorKind::kNotFound, "{}: no such file or directory. Check the path.", path);
  if (!info->is_directory()) return OpenFile(fs, path);
  const std::string directory = ResolveHubFolder(fs, path);
  if (!IsHfDirectory(fs, directory)) FailNoCheckpoint(fs, directory);
  return OpenHfDirectory(directory, context);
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
    std::string sample(ByteCount(tensor.dtype, ElementCount(tiles[0].shape)), '\0');
    const TensorRead read{i, DensePiece(tiles[0], sample.data())};
    source.Read({&read, 1});
    summary += sample;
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
