// The exception for memory that has run out, on the host or on a device.
#pragma once

#include <new>
#include <stdexcept>
#include <string>

namespace shardkeep {

// A std::bad_alloc that says which memory has run out.
class OutOfMemory : public std::bad_alloc {
 public:
  explicit OutOfMemory(const std::string& message) : message_(message) {}

  const char* what() const noexcept override { return message_.what(); }

 private:
  std::runtime_error message_;  // Unlike a string, a runtime_error is copied without throwing.
};

}  // namespace shardkeep
