#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace shardkeep::testing {

// A call of a FileSystem, or of one of its files.
struct Call {
  // "open", "read", "stat", "list", "real_path"; "create", "reserve", "write", "truncate", "sync",
  // "close", "mkdir", "rename", "link", "chmod", "remove", "sync_directory".
  std::string_view name;
  std::string path;    // For a rename or a link, the new name.
  int64_t number = 0;  // Among the calls through one FaultyFileSystem, from 0.

  bool only_looks() const;
  bool needs_space() const;
  bool is_sync() const { return name.starts_with("sync"); }
};

enum class Fault : uint8_t {
  kNone,
  kError,        // An I/O error, and no effect.
  kKill,         // The same for this call and all later ones.
  kLostReply,    // The call takes effect, and then reports an I/O error.
  kShortWrite,   // Half of the bytes land before the I/O error.
  kNoSpace,      // No space, and no effect.
  kStaysFull,    // The same for this call and all later ones that need space.
  kDoesNothing,  // For a sync: success, and no effect.
};

std::string_view FaultName(Fault fault);

// False where the fault cannot happen, or is the same as kError.
bool CanHappen(Fault fault, const Call& call);

}  // namespace shardkeep::testing
