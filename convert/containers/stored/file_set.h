#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ckpt/io/file_system.h"
#include "ckpt/model/source.h"
#include "convert/containers/stored/stored_array.h"

namespace shardkeep {

// A stretch of a file that is checked as a whole, such as an entry of a zip archive.
struct RecordPlace {
  size_t file = 0;
  Range bytes;
  std::optional<uint32_t> crc32;
  std::optional<int64_t> inflated_bytes;  // If it is deflated.
};

// A box of an array, and the memory to fill with it.
struct ArrayRead {
  StoredArray array;  // Of the box's shape.
  void* data = nullptr;
  Dims strides;
};

// The files of one checkpoint, and the records in them. Each record's CRC-32 is put together from
// the reads that pass, in any order, so checking it costs no second pass. Safe from any thread.
class FileSet {
 public:
  FileSet(FileSystem& fs, std::string directory);
  ~FileSet();

  FileSystem& fs() const;
  const std::string& directory() const;

  // Returns the number of a file, the same each time. `name` is relative to the directory. Throws
  // Error (kCorrupt) if it leads outside, or the file is missing.
  size_t Add(const std::string& name);

  std::vector<StoredFile> List() const;
  std::string PathOf(size_t file) const;
  int64_t SizeOf(size_t file) const;

  // Throws Error (kReplaced) if the file has changed since it was added.
  std::shared_ptr<const ReadableFile> Open(size_t file) const;

  // Returns the function that a Source over these files has as Contents::require_unchanged.
  std::function<void()> ChangeCheck() const;

  // Throws Error (kCorrupt) unless it lies inside its file. `label` is for messages.
  std::shared_ptr<Record> AddRecord(const RecordPlace& place, std::string label);
  // All that have been added, in that order.
  std::vector<std::shared_ptr<Record>> Records() const;

  // All three throw Error (kCorrupt) once a record has been read to its end and is damaged.
  void Read(std::span<const ArrayRead> reads, const ReadOptions& options = {}) const;
  std::string ReadBytes(const StoredArray& array) const;  // Row-major.
  std::string ReadBytes(const std::shared_ptr<Record>& record) const;

  // For a pickle or the like that is no record, and has been checked against a CRC-32.
  void NoteCheckedIndex();
  bool HasCheckedIndex() const;

  // Reads whatever has not been read yet of a record, and checks it. One without a CRC is read
  // only if the options bypass the cache, as a verification's do.
  void Finish(const std::shared_ptr<Record>& record, const ReadOptions& options) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardkeep
