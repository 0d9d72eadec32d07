#include "convert/format.h"

#include <array>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/io/path.h"

namespace shardkeep {
namespace {

constexpr std::array<std::string_view, 3> kNames = {"shardkeep", "safetensors", "hf"};

}  // namespace

std::string_view FormatName(Format format) { return kNames.at(static_cast<size_t>(format)); }

Format ParseFormat(std::string_view name) {
  for (size_t i = 0; i < kNames.size(); ++i) {
    if (AsciiLower(name) == kNames[i]) return static_cast<Format>(i);
  }
  Fail(ErrorKind::kUnsupported,
       "this version cannot write the format {}. Use --to shardkeep, safetensors or hf.",
       Quoted(name));
}

Format FormatForPath(std::string_view path) {
  const std::string name = AsciiLower(BaseName(path));
  if (name.ends_with(".safetensors")) return Format::kSafetensors;
  if (name.ends_with(".pt") || name.ends_with(".pth") || name.ends_with(".h5")) {
    Fail(ErrorKind::kUnsupported,
         "{}: the extension asks for the {} format, which this version cannot write. Use another "
         "name, or --to shardkeep, safetensors or hf.",
         path, name.ends_with(".h5") ? "hdf5" : "torch");
  }
  return Format::kShardkeep;
}

}  // namespace shardkeep
