#include "ckpt/native/format/view_image.h"

#include <cmath>
#include <map>
#include <vector>

#include "ckpt/io/path.h"
#include "ckpt/memory/cast.h"
#include "ckpt/memory/numeric.h"
#include "ckpt/native/format/file_names.h"
#include "ckpt/native/format/hdf5_dataset.h"

namespace shardkeep {
namespace {

// HDF5 reads the names of a virtual dataset's sources as printf formats.
std::string Literal(const std::string& name) {
  std::string escaped;
  for (const char c : name) escaped.append(c == '%' ? 2 : 1, c);
  return escaped;
}

// HDF5 reads a missing source file as the fill value, without complaint.
void FillWithNan(hid_t properties, DType dtype) {
  if (dtype != DType::kC64 && !IsCastable(dtype)) return;
  uint64_t bits = RoundToBits(dtype == DType::kC64 ? DType::kF32 : dtype, std::nan(""));
  if (dtype == DType::kC64) bits |= bits << 32;
  CheckHdf5(H5Pset_fill_value(properties, MakeType(dtype), &bits));
}

void MapPieces(hid_t properties, const TensorInfo& tensor, const Runs& owners, uint64_t save_id,
               const std::string& directory) {
  const Box whole = WholeBox(tensor.shape);
  std::map<int64_t, int64_t> pieces_in_file;
  tensor.cut->ForEachPiece(whole,
                           [&](int64_t cell, const Box&) { ++pieces_in_file[owners[cell]]; });

  const TensorInfo stored{.name = tensor.alias_of.value_or(tensor.name)};
  const Hdf5Id space = MakeSpace(DatasetBox(tensor, whole).shape);
  tensor.cut->ForEachPiece(whole, [&](int64_t cell, const Box& piece) {
    const Box box = DatasetBox(tensor, piece);
    if (!box.shape.empty()) {
      const std::vector<hsize_t> start(box.offset.begin(), box.offset.end());
      const std::vector<hsize_t> count(box.shape.begin(), box.shape.end());
      CheckHdf5(
          H5Sselect_hyperslab(space, H5S_SELECT_SET, start.data(), nullptr, count.data(), nullptr));
    }
    const int64_t file = owners[cell];
    const std::string path = Literal(JoinPath(directory, ShardName(save_id, file)));
    const std::string name = Literal(PieceDatasetName(stored, piece, pieces_in_file[file] == 1));
    CheckHdf5(H5Pset_virtual(properties, space, path.c_str(), name.c_str(), MakeSpace(box.shape)));
  });
}

}  // namespace

std::string BuildViewImage(const Manifest& manifest, const std::string& directory) {
  const Catalog& catalog = manifest.catalog;
  const SparseImage image = BuildHdf5Image(std::ssize(catalog.tensors), [&](hid_t file) {
    WriteAttribute(file, kViewAttribute, directory);
    WriteAttribute(file, "warning",
                   "Reads through this view are not checked. Floats read as NaN, and other types "
                   "as 0, once a shard is moved or gone.");
    for (size_t i = 0; i < catalog.tensors.size(); ++i) {
      const TensorInfo& tensor = catalog.tensors[i];
      const Hdf5Id properties(H5Pcreate(H5P_DATASET_CREATE));
      FillWithNan(properties, tensor.dtype);
      MapPieces(properties, tensor, *catalog.owners[i], manifest.save_id, directory);
      CreateDataset(file, DatasetName(tensor.name), tensor, WholeBox(tensor.shape), properties);
    }
  });
  std::string bytes(image.size(), '\0');
  image.Read(0, AsMutableBytes(bytes));
  return bytes;
}

}  // namespace shardkeep
