#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "convert/containers/export_file.h"

namespace shardkeep {

// What goes into an entry: a box of a Source's tensor, one of its objects, or else `bytes`.
struct ZipItem {
  std::string name;
  std::string bytes;
  std::optional<size_t> tensor;
  Box box;
  std::optional<size_t> object;
};

// An archive, laid out but not written. Entries are stored, and aligned as PyTorch aligns them.
// Zip64 is used wherever a size or an offset needs it.
class ZipPlan {
 public:
  struct Entry {
    ZipItem item;
    int64_t header_offset = 0;
    int64_t data_offset = 0;
    int64_t size_bytes = 0;

    bool is_streamed() const { return item.tensor && size_bytes > 0; }
  };

  // Items keep their order, except that tensors come last.
  ZipPlan(const Source& source, std::vector<ZipItem> items);

  const std::vector<Entry>& entries() const { return entries_; }
  bool is_streamed() const { return !entries_.empty() && entries_.back().is_streamed(); }
  int64_t directory_offset() const { return directory_offset_; }
  int64_t size_bytes() const { return size_bytes_; }

 private:
  std::vector<Entry> entries_;
  int64_t directory_offset_ = 0;
  int64_t size_bytes_ = 0;
};

// A file of archives, one after the other. Those that are not streamed must come first.
struct ZipFilePlan {
  std::string name;
  std::vector<ZipPlan> archives;
};

// At least one file, all written in one pass, so that twins in different files share their reads.
// The source is borrowed.
std::vector<ExportFile> ZipFiles(const Source& source, std::vector<ZipFilePlan> files);
ExportFile ZipFile(std::string name, const Source& source, std::vector<ZipPlan> archives);

}  // namespace shardkeep
