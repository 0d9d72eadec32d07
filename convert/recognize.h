// What a file is, by the first bytes that ReadStart gives.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace shardkeep {

// So many bytes reach past the signature of a tar archive.
inline constexpr int64_t kSignatureBytes = 512;

// Returns true for the start of a safetensors file, a file of torch.save or an HDF5 file.
bool HasCheckpointSignature(std::string_view start);

// The format has no magic: a plausible length is followed by a JSON object.
bool LooksLikeSafetensors(std::string_view start);

// Git leaves such a pointer in the place of a large file that it has not downloaded.
bool IsLfsPointer(std::string_view start);

// The cause and the cure, if this is what a failed download leaves in a file's place: nothing, a
// Git LFS pointer or a web page.
std::optional<std::string> DescribeImpostor(std::string_view start);

// The same if it is a known kind of file that cannot be opened as a checkpoint.
std::optional<std::string> DescribeUnsupported(std::string_view start);

}  // namespace shardkeep
