#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace shardkeep {

enum class ErrorKind : uint8_t {
  kInvalidArgument,   // The request cannot be met as it stands.
  kNotFound,          // No such path, tensor or object.
  kAlreadyExists,     // The target is taken.
  kPermissionDenied,  // Access refused, or a read-only file system.
  kCorrupt,           // Stored data is damaged or incomplete.
  kUnsupported,       // Valid, but beyond this version or this file system.
  kReplaced,          // Another process replaced what was being read or written.
  kNoSpace,           // The disk or the quota is full.
  kIo,                // Any other failure of the operating system.
  kTimeout,           // Another rank did not show up in time.
  kCancelled,         // For a progress callback to throw.
  kDevice,            // A GPU, its driver or one of its libraries has failed.
};

// The one exception type. Code branches on `kind()`; people read `what()`.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

}  // namespace shardkeep
