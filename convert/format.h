#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "ckpt/io/file_system.h"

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

// Returns the format to write at `path`: the one that was `asked` for, or else the extension's.
// Throws Error (kInvalidArgument) if the extension names a format that cannot be written, or if one
// file would get the extension by which loaders recognize another format.
Format ChooseFormat(FileSystem& fs, const std::string& path, std::optional<Format> asked);

}  // namespace shardkeep
