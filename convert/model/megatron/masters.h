// Compares an optimizer's master weights with the model's weights, which should be their roundings.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <string_view>

#include "ckpt/model/source.h"

namespace shardkeep::megatron {

// The bytes of some elements, in row-major order.
struct Elements {
  DType dtype = DType::kF32;
  std::string_view bytes;
};

// Returns whether `masters`, rounded to the dtype `trained` in which the model was trained, equal
// `weights`. The weights may have been cast to another dtype since. All three dtypes must be
// castable.
bool RoundTo(Elements masters, DType trained, Elements weights);

// The same box of a tensor of master weights and of its weight. `master` and `weight` are their
// indices in a Source.
struct MasterTile {
  size_t master = 0;
  size_t weight = 0;
  Box box;
  Elements masters;
  Elements weights;
};

using MasterComparer = std::function<void(const Source&, const MasterTile&)>;

// Returns a Source with the contents of `source` that calls `compare`, from several threads, for
// each tile of master weights that is read from it. This spares a separate pass, which would read
// the master weights twice. `weights` maps the index of each master tensor to that of its weight.
SourcePtr WithMastersCompared(SourcePtr source, std::map<size_t, size_t> weights,
                              MasterComparer compare);

}  // namespace shardkeep::megatron
