#include "convert/containers/signatures.h"

#include <algorithm>
#include <array>

#include "ckpt/base/bytes.h"
#include "ckpt/base/text.h"
#include "ckpt/native/format/manifest.h"

namespace shardkeep {
bool LooksLikeSafetensors(std::string_view start) {
  return start.size() > 8 && LoadScalar<uint64_t>(start.data()) < uint64_t{1} << 32 &&
         Trimmed(start.substr(8)).starts_with('{');
}

bool IsLfsPointer(std::string_view start) {
  return Trimmed(start).starts_with("version https://git-lfs");
}

std::optional<std::string> DescribeFailedDownload(std::string_view start) {
  if (start.empty()) return "the file is empty. Download or copy it again.";
  const std::string text = AsciiLower(Trimmed(start.substr(0, 256)));
  if (IsLfsPointer(text)) {
    return "this is a Git LFS pointer, not the file itself. Run 'git lfs pull'.";
  }
  if (text.starts_with("<!doctype") || text.starts_with("<html") || text.starts_with("<?xml")) {
    return "this is an HTML or XML page, probably an error from a download. Download it again.";
  }
  return std::nullopt;
}

std::optional<std::string> DescribeUnsupported(std::string_view start) {
  const std::string supported = " docs/converting.md lists the formats that Shardkeep reads.";
  if (start.starts_with(kManifestMagic)) {
    return "this is one file of a Shardkeep checkpoint. Give its directory.";
  }
  if (start.starts_with("GGUF")) return "this is a GGUF file." + supported;
  if (start.starts_with("\x93NUMPY")) return "this is a NumPy file." + supported;
  if (start.starts_with("\x1f\x8b\x08") || start.starts_with("\x28\xb5\x2f\xfd")) {
    return "this file is compressed with gzip or zstd. Unpack it first.";
  }
  if (std::ranges::any_of(std::array{"BZh", "\xfd\x37zXZ", "\x04\x22\x4d\x18", "7z\xbc\xaf"},
                          [&](const char* magic) { return start.starts_with(magic); })) {
    return "this file is compressed with bzip2, xz, lz4 or 7-Zip. Unpack it first.";
  }
  constexpr size_t kTarMagicOffset = 257;
  if (start.size() > kTarMagicOffset && start.substr(kTarMagicOffset).starts_with("ustar")) {
    return "this is a tar archive. Unpack it, or if the earliest PyTorch wrote it, load it and "
           "save "
           "it again with torch.save.";
  }
  // A shorter file could be a torch.save file that is cut off inside its magic number.
  if (start.size() > 24 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5 &&
      start[2] != '\x8a') {
    return "this is a plain pickle, not a file that torch.save wrote. Save it again with "
           "torch.save.";
  }
  if (Trimmed(start).starts_with('{')) {
    return "this is a JSON file. For a Hugging Face model, give its directory.";
  }
  return std::nullopt;
}

}  // namespace shardkeep
