#include "ckpt/native/format/skeleton.h"

#include "ckpt/native/format/hdf5_dataset.h"

namespace shardkeep {

Skeleton BuildSkeleton(const Catalog& catalog, std::span<const StoredPiece> pieces) {
  Skeleton skeleton;
  skeleton.image = BuildHdf5Image(std::ssize(pieces), [&](hid_t file) {
    const Hdf5Id properties = ContiguousProperties();
    for (size_t i = 0; i < pieces.size(); ++i) {
      const auto& [number, box] = pieces[i];
      const TensorInfo& tensor = catalog.tensors[number];
      const bool is_only_piece = (i == 0 || pieces[i - 1].tensor != number) &&
                                 (i + 1 == pieces.size() || pieces[i + 1].tensor != number);
      const Hdf5Id dataset = CreateDataset(file, PieceDatasetName(tensor, box, is_only_piece),
                                           tensor, box, properties);
      skeleton.offsets.push_back(static_cast<int64_t>(H5Dget_offset(dataset)));
      CheckHdf5(skeleton.offsets.back());
    }
  });
  return skeleton;
}

}  // namespace shardkeep
