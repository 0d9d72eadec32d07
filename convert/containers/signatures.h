// Recognizes kinds of files. Each function takes `start`, a file's first bytes as ReadStart returns
// them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace shardkeep {

// Returns whether a plausible length is followed by a JSON object. The safetensors format has no
// magic number, so this is the best test that there is.
bool LooksLikeSafetensors(std::string_view start);

// Returns whether the file is a Git LFS pointer, which Git leaves in place of a large file that it
// has not downloaded.
bool IsLfsPointer(std::string_view start);

// Returns the cause and what to do, as the text of an error, if the file is what a failed download
// leaves: an empty file, a Git LFS pointer or a web page.
std::optional<std::string> DescribeFailedDownload(std::string_view start);

// Returns the cause and what to do, as the text of an error, if the file is of a known kind that
// cannot be opened as a checkpoint, such as GGUF or a tar archive.
std::optional<std::string> DescribeUnsupported(std::string_view start);

}  // namespace shardkeep
