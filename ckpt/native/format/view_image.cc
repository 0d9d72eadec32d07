#include "ckpt/native/format/view_image.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "ckpt/io/path.h"
#include "ckpt/memory/cast.h"
#include "ckpt/memory/numeric.h"
#include "ckpt/native/format/file_names.h"
#include "ckpt/native/format/hdf5_dataset.h"
#include "ckpt/native/format/hdf5_encoding.h"
#include "ckpt/native/format/hdf5_layout.h"
#include "ckpt/native/format/skeleton.h"

namespace shardkeep {
namespace {

// Builds a global heap, which is a list of collections of numbered objects.
class GlobalHeap {
 public:
  GlobalHeapId Add(std::string_view object) {
    if (objects_.size() >= kLeastCollectionBytes) EndCollection();
    hdf5::Put<2, 2, 4, 8>(objects_, ++count_, 0, 0, object.size());
    objects_ += object;
    objects_.resize(RoundUp(std::ssize(objects_), 8));
    return {std::ssize(bytes_), count_};
  }

  std::string Finish() && {
    if (count_ > 0) EndCollection();
    return std::move(bytes_);
  }

 private:
  static constexpr size_t kLeastCollectionBytes = 4096;
  static constexpr size_t kPrefixBytes =
      16;  // A collection and an object both start with this many.

  // A collection ends in the object numbered 0, which is its free space.
  void EndCollection() {
    const size_t used = kPrefixBytes + objects_.size();
    const size_t size = std::max(used + kPrefixBytes, kLeastCollectionBytes);
    bytes_ += "GCOL";
    hdf5::Put<1, 3, 8>(bytes_, 1, 0, size);
    bytes_ += std::exchange(objects_, {});
    hdf5::Put<2, 2, 4, 8>(bytes_, 0, 0, 0, size - used);
    bytes_.append(size - used - kPrefixBytes, '\0');
    count_ = 0;
  }

  std::string bytes_;
  std::string objects_;  // The objects of the collection that has not ended yet.
  uint32_t count_ = 0;
};

// HDF5 reads the names of a virtual dataset's sources as printf formats.
void PutSourceName(std::string& out, const std::string& name) {
  for (const char c : name) out.append(c == '%' ? 2 : 1, c);
  out += '\0';
}

void SelectAll(std::string& out) {
  constexpr int kAll = 3;
  hdf5::Put<4, 4, 8>(out, kAll, 1, 0);
}

void SelectBox(std::string& out, const Box& box) {
  constexpr int kHyperslab = 2;
  constexpr int kIsRegular = 1;
  const size_t rank = box.shape.size();
  if (rank == 0) return SelectAll(out);
  hdf5::Put<4, 4, 1, 4, 4>(out, kHyperslab, 2, kIsRegular, 4 + 32 * rank, rank);
  // Each dimension has a start, a stride, a count of blocks, and the extent of a block.
  for (size_t d = 0; d < rank; ++d) hdf5::Put<8, 8, 8, 8>(out, box.offset[d], 1, 1, box.shape[d]);
}

// HDF5 reads a missing source file as the fill value, without complaint.
std::optional<uint64_t> NanOf(DType dtype) {
  if (dtype != DType::kC64 && !IsCastable(dtype)) return std::nullopt;
  const uint64_t bits = RoundToBits(dtype == DType::kC64 ? DType::kF32 : dtype, std::nan(""));
  return dtype == DType::kC64 ? bits | bits << 32 : bits;
}

// Returns the heap object that says which dataset of which shard holds each piece of `tensor`.
std::string MapPieces(const TensorInfo& tensor, const Runs& owners, uint64_t save_id,
                      const std::string& directory) {
  const Box whole = WholeBox(tensor.shape);
  std::map<int64_t, int64_t> pieces_in_file;
  tensor.cut->ForEachPiece(whole,
                           [&](int64_t cell, const Box&) { ++pieces_in_file[owners[cell]]; });

  const std::string stored = tensor.alias_of.value_or(tensor.name);
  std::string out;
  hdf5::Put<1, 8>(out, 0, tensor.cut->PieceCount());
  tensor.cut->ForEachPiece(whole, [&](int64_t cell, const Box& piece) {
    const int64_t file = owners[cell];
    PutSourceName(out, JoinPath(directory, ShardName(save_id, file)));
    PutSourceName(out, PieceDatasetName(stored, piece, pieces_in_file[file] == 1));
    SelectAll(out);
    SelectBox(out, DatasetBox(tensor, piece));
  });
  hdf5::Seal(out, 0);
  return out;
}

}  // namespace

std::string BuildViewImage(const Manifest& manifest, const std::string& directory) {
  const Catalog& catalog = manifest.catalog;
  BoxPool boxes;
  GlobalHeap heap;
  std::vector<Hdf5Dataset> datasets;
  for (size_t i = 0; i < catalog.tensors.size(); ++i) {
    const TensorInfo& tensor = catalog.tensors[i];
    datasets.push_back({&tensor, boxes.Keep(WholeBox(tensor.shape))});
    if (tensor.size_bytes() == 0) continue;
    datasets.back().mapping =
        heap.Add(MapPieces(tensor, *catalog.owners[i], manifest.save_id, directory));
    datasets.back().fill = NanOf(tensor.dtype);
  }
  const Hdf5Layout layout(
      {.dataset_count = datasets.size(),
       .dataset_at = [&](size_t i) { return datasets[i]; },
       .attributes = {{kViewAttribute, directory},
                      {"warning",
                       "Reads through this view are not checked. Floats read as NaN, and other "
                       "types as 0, once a shard is moved or gone."}},
       .global_heap = std::move(heap).Finish()});
  std::string bytes(layout.size(), '\0');
  layout.Read(0, AsMutableBytes(bytes));
  return bytes;
}

}  // namespace shardkeep
