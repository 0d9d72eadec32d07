#pragma once

#include <mutex>
#include <string>

#include "ckpt/model/extent.h"
#include "convert/containers/stored/crc32.h"
#include "convert/containers/stored/file_set.h"

namespace shardkeep {

// A stretch of a file, and how much of it has been checked. As an Extent it gives the place of its
// contents: in its file, or if it is deflated, in a stream of its own. Safe from any thread.
class Record : public Extent {
 public:
  Record(const RecordPlace& place, size_t stream, std::string path, std::string label);

  const RecordPlace& place() const { return place_; }
  size_t stream() const { return stream_; }
  const std::string& path() const { return path_; }

  // For messages, the first tensor that was found in it takes the place of its label.
  void NameAfter(const std::string& tensor);
  std::string name() const;

  // Throws Error (kCorrupt) if all of it has now been seen, and it does not match its CRC.
  void See(int64_t position, ByteSpan data) const;
  void Check() const;

  const PiecewiseCrc32& seen() const { return seen_; }

 private:
  RecordPlace place_;
  size_t stream_;
  std::string path_;
  mutable std::mutex mutex_;  // Guards the name.
  std::string name_;
  bool has_tensors_name_ = false;
  mutable PiecewiseCrc32 seen_;
};

}  // namespace shardkeep
