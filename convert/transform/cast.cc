#include "convert/transform/cast.h"

#include <optional>
#include <utility>

#include "convert/transform/cast_each.h"

namespace shardkeep {

SourcePtr Cast(SourcePtr source, DType dtype,
               const std::function<bool(const TensorInfo&)>& applies) {
  CheckCastTarget(dtype);
  return CastEach(std::move(source), [&](const TensorInfo& tensor) {
    return !applies || applies(tensor) ? std::optional(dtype) : std::nullopt;
  });
}

}  // namespace shardkeep
