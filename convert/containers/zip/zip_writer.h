// Plans and writes zip archives whose entries are streamed from a Source.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "convert/containers/export_file.h"

namespace shardkeep {

// The name and contents of one entry. It holds the part `box` of the Source's tensor with the index
// `tensor`, or its object with the index `object`, or `bytes` if neither is set.
struct ZipItem {
  std::string name;
  std::string bytes;
  std::optional<size_t> tensor;
  Box box;
  std::optional<size_t> object;
};

// The layout of an archive that is not yet written. Its entries are uncompressed, and aligned as
// PyTorch aligns them. Zip64 is used wherever a size or an offset needs it.
class ZipPlan {
 public:
  struct Entry {
    ZipItem item;
    int64_t header_offset = 0;
    int64_t data_offset = 0;
    int64_t size_bytes = 0;

    bool is_streamed() const { return item.tensor && size_bytes > 0; }
  };

  // Lays out `items` in their order, except that tensors with any bytes come last.
  ZipPlan(const Source& source, std::vector<ZipItem> items);

  const std::vector<Entry>& entries() const { return entries_; }
  // Returns whether the archive holds any bytes of a tensor.
  bool is_streamed() const { return !entries_.empty() && entries_.back().is_streamed(); }
  int64_t directory_offset() const { return directory_offset_; }
  int64_t size_bytes() const { return size_bytes_; }

 private:
  std::vector<Entry> entries_;
  int64_t directory_offset_ = 0;
  int64_t size_bytes_ = 0;
};

// A file that holds `archives` one after the other. Those that are not streamed must come first.
struct ZipFilePlan {
  std::string name;
  std::vector<ZipPlan> archives;
};

// Returns the `files`, of which there must be at least one. The first one's `write` writes them all
// in one pass, so that tensors of one TensorInfo::read_group share their reads even across files.
// `source` must outlive the writing.
std::vector<ExportFile> ZipFiles(const Source& source, std::vector<ZipFilePlan> files);

// Returns one file called `name` that holds `archives`. `source` must outlive the writing.
ExportFile ZipFile(std::string name, const Source& source, std::vector<ZipPlan> archives);

}  // namespace shardkeep
