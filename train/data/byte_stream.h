// A file's bytes from start to end, unpacked if it is compressed with gzip.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "ckpt/io/file_system.h"

namespace shardkeep::train {

class ByteStream {
 public:
  // `file` is borrowed.
  explicit ByteStream(const ReadableFile& file);
  ~ByteStream();

  // Shorter than `size_bytes` only at the end. Throws Error (kCorrupt) for a damaged archive.
  std::string Read(int64_t size_bytes);

  // How much of the file has been read, and the CRC of that.
  int64_t offset_bytes() const { return offset_bytes_; }
  uint64_t crc() const { return crc_; }

 private:
  struct Inflater;

  std::string ReadStored(int64_t size_bytes);

  const ReadableFile& file_;
  int64_t offset_bytes_ = 0;
  uint64_t crc_ = 0;
  std::unique_ptr<Inflater> inflater_;
};

}  // namespace shardkeep::train
