#include "convert/recognize.h"

#include <algorithm>

#include "ckpt/base/bytes.h"
#include "ckpt/base/text.h"
#include "ckpt/format/manifest.h"

namespace shardkeep {

bool LooksLikeSafetensors(std::string_view start) {
  return start.size() > 8 && LoadScalar<uint64_t>(start.data()) < uint64_t{1} << 32 &&
         Trimmed(start.substr(8)).starts_with('{');
}

std::optional<std::string> DescribeImpostor(std::string_view start) {
  if (start.empty()) return "the file is empty. Download or copy it again.";
  const std::string text = AsciiLower(Trimmed(start.substr(0, 256)));
  if (text.starts_with("version https://git-lfs")) {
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
  // Long enough not to be a torch.save file that is cut off in its magic.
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
