// Describes what an HDF5 file holds and where, so that its data can be read without libhdf5.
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
  uint32_t parameter = 0;  // The filter's first parameter, if it has any.
};

struct Hdf5Chunk {
  int64_t cell = 0;  // The chunk's row-major index in the grid of chunks.
  Range bytes;
  uint32_t skipped_filters = 0;  // Bit i is set if filter i was not applied to this chunk.
};

// The type and shape of a dataset, and where its values lie.
struct Hdf5Array {
  enum class DataLayout : uint8_t { kContiguous, kCompact, kChunked };

  std::string path;    // The first path by which the dataset was reached.
  std::string tensor;  // The tensor's name, which ListHdf5 sets.
  DType dtype = DType::kU8;
  bool big_endian = false;
  Dims shape;

  // A dataset with no storage counts as chunked, and has no chunks.
  DataLayout layout = DataLayout::kChunked;
  Range bytes;  // The place of a contiguous dataset in the file.
  // All elements of a compact dataset, or the one element that fills the missing chunks of a
  // chunked one.
  std::string values;
  Dims chunk_shape;
  std::vector<Hdf5Filter> filters;  // The filters, in the order in which they were applied.
  std::vector<Hdf5Chunk> chunks;    // The stored chunks, sorted by cell.

  // The attributes "name", "dtype" and "global_shape", in a file that Shardkeep wrote.
  std::string own_name;
  std::string own_dtype;
  Dims own_shape;

  // Returns the number of chunks along each dimension.
  Dims Grid() const;
  // Returns the box that the chunk at `cell` covers. At an edge, it reaches beyond the shape.
  Box CellBox(int64_t cell) const;
  // Returns the size of one chunk after its filters are undone.
  int64_t ChunkBytes() const;
};

// Everything that an HDF5 file holds. A path is the names of links, joined with slashes, and the
// root's path is empty.
struct Hdf5Survey {
  struct Dataset {
    std::string path;
    uint64_t array = 0;
  };
  // An attribute, or a dataset of strings.
  struct Object {
    std::string path;
    std::string attribute;  // The attribute's name, or empty for a dataset.
    bool is_bytes = false;
    std::string stored;
  };
  struct Omission {
    std::string path;
    std::string reason;  // A clause that says why it cannot be read.
  };

  std::vector<Hdf5Array> arrays;
  std::vector<Dataset> datasets;  // Datasets that are reached without a soft link come first.
  std::vector<Object> objects;
  std::vector<Omission> omissions;

  // In a file that Shardkeep wrote, the encoded Bookkeeping and the place of the objects' bytes.
  // See bookkeeping.h.
  std::string bookkeeping;
  Range object_bytes;
};

// Throws Error (kCorrupt), naming the dataset `path`, unless a tensor can have this `shape`.
void CheckHdf5Shape(const std::string& path, const Dims& shape);

// Returns what libhdf5, running in a child process, finds in `file`. All ranges in the result lie
// inside the file, do not overlap, and agree with the shapes. Throws Error (kCorrupt) if they do
// not, or if libhdf5 fails, crashes or hangs. Throws Error (kUnsupported) for a valid file that
// cannot be read, such as one that needs a newer libhdf5.
Hdf5Survey SurveyHdf5(const ReadableFile& file);

}  // namespace shardkeep
