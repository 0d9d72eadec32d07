#include "convert/format.h"

#include <array>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/io/path.h"

namespace shardkeep {
namespace {

constexpr auto kNames = std::to_array<std::string_view>(
    {"shardkeep", "safetensors", "hf", "torch", "dcp", "megatron", "deepspeed-universal", "hdf5"});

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
  if (name.ends_with(".safetensors")) return Format::kSafetensors;
  if (name.ends_with(".pt") || name.ends_with(".pth")) return Format::kTorch;
  return name.ends_with(".h5") ? Format::kHdf5 : Format::kShardkeep;
}

}  // namespace shardkeep
