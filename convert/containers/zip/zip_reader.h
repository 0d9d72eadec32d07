#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "convert/containers/stored/file_set.h"

namespace shardkeep {

// A zip archive, zip64 too, in a stretch of a file. Methods throw Error: kCorrupt for damage, and
// kUnsupported for encryption or a compression other than deflate.
class ZipReader {
 public:
  struct Entry {
    std::string name;
    int64_t header_offset = 0;
    int64_t stored_bytes = 0;
    int64_t size_bytes = 0;
    uint32_t crc32 = 0;
    uint16_t flags = 0;
    uint16_t method = 0;
  };

  // Reads the central directory.
  ZipReader(const FileSet& files, size_t file, Range range);

  const std::vector<Entry>& entries() const { return entries_; }

  // PyTorch can be told to write zeros in place of all checksums.
  bool has_checksums() const { return has_checksums_; }

  RecordPlace Locate(const Entry& entry);

  // Checked against its CRC.
  std::string Read(const Entry& entry, int64_t max_bytes);

 private:
  [[noreturn]] void Refuse(std::string_view problem) const;

  // Offsets count from the start of the archive. The view lasts until the next call.
  std::string_view Fetch(int64_t offset, int64_t size);
  int64_t FindEnd();
  Range FindDirectory();
  Entry ParseEntry(std::string_view& directory) const;

  std::shared_ptr<const ReadableFile> file_;
  size_t number_;
  Range range_;
  std::string window_;  // The headers of a small archive are a few reads, not one each.
  int64_t window_offset_ = 0;
  std::vector<Entry> entries_;
  bool has_checksums_ = false;
};

}  // namespace shardkeep
