#include "convert/model/deepspeed_state.h"

#include <algorithm>

namespace shardkeep {

bool HasModelParallelSlices(const Source& source) {
  return std::ranges::any_of(source.tensors(), [](const TensorInfo& tensor) {
    return tensor.name.starts_with("mp_rank_00.") || tensor.name.starts_with("mp_rank_01.");
  });
}

}  // namespace shardkeep
