// Decides whether cached bytes are better mapped or read.
#pragma once

#include <atomic>
#include <cstddef>
#include <functional>

#include "ckpt/io/file_system.h"

namespace shardkeep {

// Mapping the page cache is faster than reading from it where it consists of huge pages, and slower
// where it consists of small ones. That depends on the kernel, on the file system and on how
// fragmented memory was when the file was read, so this class goes by the page faults that each
// mapping takes. Several threads may use one object.
class MappingChoice {
 public:
  // Does what `file.WithMapped` does, but returns false at once if a recent mapping was costly.
  // Each costly mapping in a row doubles the number of calls that are refused, from 1 up to 32.
  bool WithMapped(const ReadableFile& file, Range bytes,
                  const std::function<void(const std::byte*)>& use);

 private:
  std::atomic<int> pause_ = 0;  // The number of calls to refuse after the last mapping.
  std::atomic<int> refusals_left_ = 0;
};

}  // namespace shardkeep
