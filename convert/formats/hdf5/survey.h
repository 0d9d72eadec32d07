// What an HDF5 file holds and where, so that its payload can be read without libhdf5.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ckpt/io/file_system.h"
#include "ckpt/model/box.h"
#include "ckpt/model/dtype.h"

namespace shardkeep {

struct Hdf5Filter {
  int32_t id = 0;
  std::string name;
  uint32_t parameter = 0;  // The first, if it has any.
};

struct Hdf5Chunk {
  int64_t cell = 0;  // In the row-major order of the grid.
  Range bytes;
  uint32_t skipped_filters = 0;  // One bit for each.
};

// The values of a dataset.
struct Hdf5Array {
  enum class DataLayout : uint8_t { kContiguous, kCompact, kChunked };

  std::string path;    // The first by which it was reached.
  std::string tensor;  // Its name, once it has been listed.
  DType dtype = DType::kU8;
  bool big_endian = false;
  Dims shape;

  // A dataset with no storage counts as chunked, and has no chunks.
  DataLayout layout = DataLayout::kChunked;
  Range bytes;         // If contiguous.
  std::string values;  // All if compact. If chunked, the one that fills missing chunks.
  Dims chunk_shape;
  std::vector<Hdf5Filter> filters;  // In the order in which they were applied.
  std::vector<Hdf5Chunk> chunks;    // Sorted by cell.

  // In a file of ours, the attributes of these names.
  std::string own_name;
  std::string own_dtype;
  Dims own_shape;

  Dims Grid() const;                // The number of chunks along each dimension.
  Box CellBox(int64_t cell) const;  // At an edge, it reaches beyond the shape.
  int64_t ChunkBytes() const;       // Without filters.
};

// Paths are the names of links, joined with slashes. That of the root is empty.
struct Hdf5Survey {
  struct Dataset {
    std::string path;
    uint64_t array = 0;
  };
  // An attribute, or a dataset of strings.
  struct Object {
    std::string path;
    std::string attribute;  // Empty for a dataset.
    bool is_bytes = false;
    std::string stored;
  };
  struct Omission {
    std::string path;
    std::string reason;  // A clause.
  };

  std::vector<Hdf5Array> arrays;
  std::vector<Dataset> datasets;  // Those that need no soft link come first.
  std::vector<Object> objects;
  std::vector<Omission> omissions;

  // In a file of ours; see bookkeeping.h.
  std::string bookkeeping;
  Range object_bytes;
};

// Throws Error (kCorrupt) unless a tensor can have this shape.
void CheckHdf5Shape(const std::string& path, const Dims& shape);

// Has libhdf5 go through the file, in a process of its own. All places in the result lie inside
// the file, apart from each other, and agree with the shapes. Throws Error (kCorrupt) if they do
// not, or if libhdf5 fails, crashes or hangs.
Hdf5Survey SurveyHdf5(const ReadableFile& file);

}  // namespace shardkeep
