// Lays out an HDF5 file of flat datasets, without libhdf5. Shards, views and plain exports are all
// such files. The structures follow the HDF5 File Format Specification, version 3.0.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ckpt/base/bytes.h"
#include "ckpt/model/tensor.h"

namespace shardkeep {

// Refers to an object in the global heap.
struct GlobalHeapId {
  int64_t collection = 0;  // The offset of its collection in Hdf5Contents::global_heap.
  uint32_t index = 0;
};

// A dataset for a box of a tensor, with the attributes `name`, `dtype`, `global_shape` and
// `offset`. The tensor and the box are borrowed.
struct Hdf5Dataset {
  const TensorInfo* tensor = nullptr;
  const Box* box = nullptr;
  bool is_only_piece = true;  // Whether the file has no other dataset for the tensor.
  // If this is set, the dataset is virtual, and has no data of its own.
  std::optional<GlobalHeapId> mapping;
  // The bits of the element that is read where a virtual dataset's source is missing, if not zeros.
  std::optional<uint64_t> fill;
  // If this is set, the dataset has neither a name nor attributes. Instead, the root group has an
  // attribute of this name that refers to it.
  const char* referring_attribute = nullptr;
};

struct Hdf5Contents {
  // An attribute of the root group. Its value is a string or an array of bytes, of any size.
  struct Attribute {
    std::string name;
    std::string value;
    bool is_text = true;
  };

  // A further name for a dataset.
  struct Alias {
    std::string tensor_name;
    size_t dataset = 0;
  };

  size_t dataset_count = 0;
  // Returns the dataset with a number. Any thread may call it for as long as the layout lasts.
  std::function<Hdf5Dataset(size_t)> dataset_at;
  std::vector<Alias> aliases;
  std::vector<Attribute> attributes;
  std::string global_heap;  // The collections that the datasets' `mapping` refers to.
};

// The bytes of an HDF5 file apart from its datasets' data, for which it leaves room. All structures
// come first. The data follow in the order of the datasets, with no gaps except that data of 64 KiB
// or more are aligned for direct I/O. HDF5 1.10 reads the file, and can also change it.
//
// The datasets' headers are most of the structures. They are not kept, but made as they are read.
class Hdf5Layout {
 public:
  // Throws Error (kUnsupported) if the names are too many for an HDF5 group.
  explicit Hdf5Layout(Hdf5Contents contents);

  int64_t size() const { return size_; }

  // Returns where the data of `dataset` go. The range is empty if there are none.
  Range DataOf(size_t dataset) const { return data_[dataset]; }

  // Fills `out` with the file's bytes from `offset` on, with zeros in place of data. It is safe
  // from any thread.
  void Read(int64_t offset, MutableByteSpan out) const;

 private:
  void AppendHeader(size_t number, std::string& out) const;

  std::function<Hdf5Dataset(size_t)> dataset_at_;
  std::vector<uint32_t> link_counts_;  // The number of names of each dataset.
  std::string front_;                  // All that comes before the datasets' headers.
  // The address of each dataset's header, followed by the end of the last.
  std::vector<int64_t> headers_;
  std::string
      tables_;  // The global heap, and the heaps and trees of the root group, after the headers.
  std::vector<Range> data_;
  int64_t size_ = 0;
};

}  // namespace shardkeep
