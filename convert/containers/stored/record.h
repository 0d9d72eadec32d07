// A range of bytes in a checkpoint's file, and how much of it has been checked against its CRC-32.
#pragma once

#include <mutex>
#include <string>

#include "ckpt/model/extent.h"
#include "convert/containers/stored/crc32.h"
#include "convert/containers/stored/file_set.h"

namespace shardkeep {

// A record, as FileSet::AddRecord makes it. Its base class Extent says where its contents lie: in
// its file, or if it is deflated, in a stream of its own. It is safe to use from any thread.
class Record : public Extent {
 public:
  Record(const RecordPlace& place, size_t stream, std::string path, std::string label);

  const RecordPlace& place() const { return place_; }
  // Returns the number under which the FileSet's reader opens the record's contents.
  size_t stream() const { return stream_; }
  const std::string& path() const { return path_; }

  // Makes messages call the record `tensor` in place of its label. Only the first call counts.
  void NameAfter(const std::string& tensor);
  std::string name() const;

  // Adds `data`, which was read at `position` of the contents, to the record's CRC, and calls
  // Check.
  void See(int64_t position, ByteSpan data) const;
  // Throws Error (kCorrupt) if all of the record has been read, and it does not match its CRC.
  void Check() const;
  [[noreturn]] void FailDamaged() const;

  // Makes the record count as unread, once what was read of it has been checked in another way.
  void ForgetReads() const { seen_.Clear(); }

  const PiecewiseCrc32& seen() const { return seen_; }

 private:
  RecordPlace place_;
  size_t stream_;
  std::string path_;
  mutable std::mutex mutex_;  // It guards `name_` and `has_tensors_name_`.
  std::string name_;
  bool has_tensors_name_ = false;
  mutable PiecewiseCrc32 seen_;
};

}  // namespace shardkeep
