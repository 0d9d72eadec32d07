// What a file is, by the first bytes that ReadStart gives.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace shardkeep {

// The format has no magic: a plausible length is followed by a JSON object.
bool LooksLikeSafetensors(std::string_view start);

// Git leaves such a pointer in the place of a large file that it has not downloaded.
bool IsLfsPointer(std::string_view start);

// The cause and the cure, if this is what a failed download leaves in a file's place: nothing, a
// Git LFS pointer or a web page.
std::optional<std::string> DescribeFailedDownload(std::string_view start);

// The same if it is a known kind of file that cannot be opened as a checkpoint.
std::optional<std::string> DescribeUnsupported(std::string_view start);

}  // namespace shardkeep
