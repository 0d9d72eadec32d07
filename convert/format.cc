#include "convert/format.h"

#include <algorithm>
#include <array>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/io/path.h"
#include "ckpt/native/manifest_file.h"

namespace shardkeep {
namespace {

constexpr auto kNames = std::to_array<std::string_view>(
    {"shardkeep", "safetensors", "hf", "torch", "dcp", "megatron", "deepspeed-universal", "hdf5"});

constexpr auto kExtensions = std::to_array<std::pair<std::string_view, Format>>({
    {".safetensors", Format::kSafetensors},
    {".safetensor", Format::kSafetensors},
    {".pt", Format::kTorch},
    {".pth", Format::kTorch},
    {".pth.tar", Format::kTorch},
    {".bin", Format::kTorch},
    {".ckpt", Format::kTorch},
    {".h5", Format::kHdf5},
    {".hdf5", Format::kHdf5},
    {".hdf", Format::kHdf5},
});

constexpr auto kUnwritableExtensions = std::to_array<std::string_view>(
    {".gguf",    ".ggml",   ".onnx",   ".ort",      ".npz",    ".npy",       ".msgpack", ".keras",
     ".pb",      ".tflite", ".engine", ".mlmodel",  ".nemo",   ".mlpackage", ".pt2",     ".pte",
     ".ptl",     ".ot",     ".pkl",    ".pickle",   ".joblib", ".pdparams",  ".zarr",    ".distcp",
     ".parquet", ".arrow",  ".mat",    ".json",     ".zip",    ".tar",       ".tgz",     ".gz",
     ".zst",     ".xz",     ".bz2",    ".llamafile"});

}  // namespace

std::string_view FormatName(Format format) { return kNames.at(static_cast<size_t>(format)); }

bool IsSingleFile(Format format) {
  return format == Format::kSafetensors || format == Format::kTorch || format == Format::kHdf5;
}

Format ParseFormat(std::string_view name) {
  for (size_t i = 0; i < kNames.size(); ++i) {
    if (AsciiLower(name) == kNames[i]) return static_cast<Format>(i);
  }
  Fail(ErrorKind::kUnsupported,
       "this version cannot write the format {}. Use --to shardkeep, safetensors, hf, torch, dcp, "
       "megatron, deepspeed-universal or hdf5.",
       Quoted(name));
}

Format FormatForPath(std::string_view path) {
  const std::string name = AsciiLower(BaseName(path));
  for (const auto& [extension, format] : kExtensions) {
    if (name.ends_with(extension)) return format;
  }
  return Format::kShardkeep;
}

Format ChooseFormat(FileSystem& fs, const std::string& path, std::optional<Format> asked) {
  // No loader takes a directory for a file, whatever its name. Lightning names its own "last.ckpt".
  if (asked && !IsSingleFile(*asked)) return *asked;
  const std::string name = AsciiLower(BaseName(path));
  const Format named = FormatForPath(path);
  const auto* unwritable = std::ranges::find_if(
      kUnwritableExtensions, [&](std::string_view extension) { return name.ends_with(extension); });
  const bool is_unwritable =
      named == Format::kShardkeep && unwritable != kUnwritableExtensions.end();
  if (!asked && (is_unwritable || named != Format::kShardkeep) && HasNativeFiles(fs, path))
    return Format::kShardkeep;
  if (is_unwritable) {
    Fail(ErrorKind::kInvalidArgument,
         "{}: Shardkeep cannot write {} files. End the name in .safetensors, .pt or .h5 for one "
         "file, or leave the extension out for a directory.",
         path, *unwritable);
  }
  if (!asked) return named;
  // Files of many formats have these two extensions.
  const bool is_generic = name.ends_with(".bin") || name.ends_with(".ckpt");
  if (named == Format::kShardkeep || named == *asked || is_generic) return *asked;
  Fail(ErrorKind::kInvalidArgument,
       "{}: the extension says {}, but --to says {}, so loaders would misread the file. Change one "
       "of them.",
       path, FormatName(named), FormatName(*asked));
}

}  // namespace shardkeep
