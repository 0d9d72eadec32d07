#include "convert/formats/hdf5/storage.h"

#include <algorithm>
#include <array>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"

namespace shardkeep {
namespace {

using DataLayout = Hdf5Array::DataLayout;

// Returns the element that fills missing chunks. As in h5py, it is zero unless the file says
// otherwise.
std::string FillValue(hid_t properties, hid_t type) {
  std::string value(H5Tget_size(type), '\0');
  H5D_fill_value_t status{};
  H5D_fill_time_t time{};
  CheckHdf5(H5Pfill_value_defined(properties, &status));
  CheckHdf5(H5Pget_fill_time(properties, &time));
  if (status == H5D_FILL_VALUE_USER_DEFINED && time != H5D_FILL_TIME_NEVER)
    CheckHdf5(H5Pget_fill_value(properties, type, value.data()));
  return value;
}

Dims ChunkShape(hid_t properties, const Hdf5Array& array) {
  std::vector<hsize_t> extents(array.shape.size());
  const int rank = H5Pget_chunk(properties, static_cast<int>(extents.size()), extents.data());
  Dims shape(extents.begin(), extents.end());
  CheckHdf5Shape(array.path, shape);
  if (rank != std::ssize(shape) || ElementCount(shape) == 0)
    Fail(ErrorKind::kCorrupt, "{} has chunks of no valid shape", Quoted(array.path));
  return shape;
}

class ChunkFinder {
 public:
  ChunkFinder(ConfinedFile& file, hid_t dataset, hid_t properties, Hdf5Array& array)
      : file_(file), dataset_(dataset), space_(H5Dget_space(dataset)), array_(array) {
    unsigned options = 0;
    CheckHdf5(H5Pget_chunk_opts(properties, &options));
    plain_edges_ = (options & H5D_CHUNK_DONT_FILTER_PARTIAL_CHUNKS) != 0;
  }

  void FindAll() {
    hsize_t count = 0;
    CheckHdf5(H5Dget_num_chunks(dataset_, space_, &count));
    const auto stored = static_cast<int64_t>(count);
    const int64_t cells = ElementCount(array_.Grid());
    // Trying every cell is quicker unless few have chunks. One try takes about as long as libhdf5
    // needs to pass 256 chunks on its way to the nth.
    if (stored == 0 || cells / stored <= 16 + stored / 256) {
      for (int64_t cell = 0; cell < cells && std::ssize(array_.chunks) < stored; ++cell) Try(cell);
    } else {
      for (int64_t n = 0; n < stored; ++n) Try(CellOfNth(n));
      std::ranges::sort(array_.chunks, {}, &Hdf5Chunk::cell);
    }
    // All chunks must be found, or one that damage has hidden would pass for one that was never
    // written.
    if (std::ssize(array_.chunks) != stored) {
      Fail(ErrorKind::kCorrupt, "{} has {}, of which only {} can be found", Quoted(array_.path),
           Counted(stored, "chunk"), array_.chunks.size());
    }
  }

 private:
  int64_t CellOfNth(int64_t n) const {
    std::vector<hsize_t> offset(array_.shape.size());
    CheckHdf5(H5Dget_chunk_info(dataset_, space_, n, offset.data(), nullptr, nullptr, nullptr));
    const Dims grid = array_.Grid();
    Dims position;
    for (size_t d = 0; d < grid.size(); ++d) {
      if (std::cmp_greater_equal(offset[d], array_.shape[d]))
        Fail(ErrorKind::kCorrupt, "{} has a chunk outside its shape", Quoted(array_.path));
      position.push_back(static_cast<int64_t>(offset[d]) / array_.chunk_shape[d]);
    }
    return FlatIndex(WholeBox(grid), position);
  }

  // Adds the chunk at `cell`, if there is one. libhdf5's calls for a chunk's address scan the whole
  // index each time, but a read looks it up directly. So this starts a read and sees where it
  // leads.
  void Try(int64_t cell) {
    const Box box = array_.CellBox(cell);
    const std::vector<hsize_t> offset(box.offset.begin(), box.offset.end());
    uint32_t skipped = 0;
    const std::optional<Range> bytes = file_.Locate(
        [&](void* out) { H5Dread_chunk(dataset_, H5P_DEFAULT, offset.data(), &skipped, out); });
    if (!bytes) return;
    if (plain_edges_ && !FitsIn(box, array_.shape)) skipped = ~uint32_t{0};
    array_.chunks.push_back({cell, *bytes, skipped});
    file_.NoteProgress();
  }

  ConfinedFile& file_;
  hid_t dataset_;
  Hdf5Id space_;
  Hdf5Array& array_;
  bool plain_edges_ = false;
};

void ReadCompact(hid_t dataset, hid_t type, Hdf5Array& array) {
  const int64_t size = ByteCount(array.dtype, ElementCount(array.shape));
  if (size > 64 * kKiB || std::cmp_not_equal(H5Dget_storage_size(dataset), size))
    Fail(ErrorKind::kCorrupt, "{} has a size that does not fit its shape", Quoted(array.path));
  array.values.resize(size);
  CheckHdf5(H5Dread(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, array.values.data()));
}

}  // namespace

std::vector<Hdf5Filter> FiltersOf(hid_t properties) {
  const int count = H5Pget_nfilters(properties);
  CheckHdf5(count);
  std::vector<Hdf5Filter> filters;
  for (int i = 0; i < count; ++i) {
    std::array<char, 64> name{};
    unsigned parameter = 0;
    size_t parameters = 1;
    const H5Z_filter_t id = H5Pget_filter2(properties, i, nullptr, &parameters, &parameter,
                                           name.size() - 1, name.data(), nullptr);
    CheckHdf5(id);
    filters.push_back({id, name.data(), parameter});
  }
  return filters;
}

std::optional<Range> ContiguousBytes(hid_t dataset) {
  const hsize_t size = H5Dget_storage_size(dataset);
  const haddr_t address = H5Dget_offset(dataset);
  if (size == 0 || address == HADDR_UNDEF) return std::nullopt;
  return Range{static_cast<int64_t>(address), static_cast<int64_t>(address + size)};
}

void FindStorage(ConfinedFile& file, hid_t dataset, hid_t properties, Hdf5Array& array) {
  const Hdf5Id type(H5Dget_type(dataset));
  const H5D_layout_t layout = H5Pget_layout(properties);
  CheckHdf5(layout);
  const bool is_empty = ElementCount(array.shape) == 0;
  if (layout == H5D_COMPACT && !is_empty) {
    array.layout = DataLayout::kCompact;
    ReadCompact(dataset, type, array);
    return;
  }
  if (const auto bytes = layout == H5D_CONTIGUOUS ? ContiguousBytes(dataset) : std::nullopt) {
    array.layout = DataLayout::kContiguous;
    array.bytes = *bytes;
    return;
  }
  array.values = FillValue(properties, type);
  if (layout == H5D_CHUNKED) {
    array.chunk_shape = ChunkShape(properties, array);
    array.filters = FiltersOf(properties);
    ChunkFinder(file, dataset, properties, array).FindAll();
  } else {
    for (const int64_t extent : array.shape)
      array.chunk_shape.push_back(std::max<int64_t>(extent, 1));
  }
}

}  // namespace shardkeep
