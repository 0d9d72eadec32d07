#include "ckpt/native/format/skeleton.h"

namespace shardkeep {

std::shared_ptr<const Hdf5Layout> BuildSkeleton(const Catalog& catalog,
                                                std::span<const StoredPiece> pieces) {
  const auto dataset_at = [&catalog, pieces](size_t i) {
    const size_t number = pieces[i].tensor;
    const bool is_only_piece = (i == 0 || pieces[i - 1].tensor != number) &&
                               (i + 1 == pieces.size() || pieces[i + 1].tensor != number);
    return Hdf5Dataset{&catalog.tensors[number], pieces[i].box, is_only_piece};
  };
  return std::make_shared<const Hdf5Layout>(Hdf5Contents{pieces.size(), dataset_at});
}

}  // namespace shardkeep
