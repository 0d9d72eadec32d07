// The faults that a FaultyFileSystem can inject, and the calls that they hit.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace shardkeep::testing {

// A call of a FileSystem, or of one of its files.
struct Call {
  // The kind of call, which is one of "open", "read", "stat", "list", "real_path"; "create",
  // "reserve", "write", "truncate", "sync", "close", "mkdir", "rename", "link", "chmod", "remove",
  // "sync_directory".
  std::string_view name;
  std::string path;    // The path. For a rename or a link, it is the new name.
  int64_t number = 0;  // The call's number among those of one FaultyFileSystem, from 0.

  bool only_looks() const;
  bool needs_space() const;
  bool is_sync() const { return name.starts_with("sync"); }
};

enum class Fault : uint8_t {
  kNone,
  kError,        // The call reports an I/O error, and has no effect.
  kKill,         // This call and all later ones report an I/O error, and have no effect.
  kLostReply,    // The call takes effect, and then reports an I/O error.
  kShortWrite,   // Half of the bytes land before the I/O error.
  kNoSpace,      // The call reports a full disk, and has no effect.
  kStaysFull,    // This call and all later ones that need space report a full disk.
  kDoesNothing,  // A sync reports success, but has no effect.
};

std::string_view FaultName(Fault fault);

// Returns false if `fault` cannot happen to `call`, or would be the same as kError.
bool CanHappen(Fault fault, const Call& call);

}  // namespace shardkeep::testing
