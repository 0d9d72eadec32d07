#pragma once

#include <cstdint>
#include <string_view>

namespace shardkeep {

// The formats that can be written.
enum class Format : uint8_t {
  kShardkeep,
  kSafetensors,
  kHf,
  kTorch,
  kDcp,
  kMegatron,
  kDeepSpeedUniversal,
  kHdf5
};

std::string_view FormatName(Format format);

// The others are directories.
bool IsSingleFile(Format format);

// Throws Error (kUnsupported) for a format that cannot be written.
Format ParseFormat(std::string_view name);
// By the extension; the native format if that says nothing.
Format FormatForPath(std::string_view path);

}  // namespace shardkeep
