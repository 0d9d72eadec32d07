#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <string_view>

#include "ckpt/model/source.h"

namespace shardkeep::megatron {

// Row-major elements.
struct Elements {
  DType dtype = DType::kF32;
  std::string_view bytes;
};

// Whether the master weights, rounded to the dtype that the model was trained in, are `weights`.
// Those may have been cast since. The three dtypes must be castable.
bool RoundTo(Elements masters, DType trained, Elements weights);

// One box of a tensor of masters and of its weight, which are given by their places in a source.
struct MasterTile {
  size_t master = 0;
  size_t weight = 0;
  Box box;
  Elements masters;
  Elements weights;
};

using MasterComparer = std::function<void(const Source&, const MasterTile&)>;

// Returns `source`, but calls `compare`, from several threads, with whatever is read of a master.
// A pass of its own would read the masters twice. `weights` has each master's weight.
SourcePtr WithMastersCompared(SourcePtr source, std::map<size_t, size_t> weights,
                              MasterComparer compare);

}  // namespace shardkeep::megatron
