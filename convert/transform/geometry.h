// Lazy transforms that rearrange elements. Each returns a Source in which the named tensors are
// replaced by the results, and reads only what is asked of it. They throw Error: kNotFound for a
// name that is not there, kInvalidArgument for shapes that do not fit.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ckpt/model/source.h"

namespace shardkeep {

SourcePtr Transpose(SourcePtr source, const std::string& name, int dim_a = 0, int dim_b = 1);

// The same elements in the same row-major order.
SourcePtr Reshape(SourcePtr source, const std::string& name, const Dims& shape);

struct NamedExtent {
  std::string name;
  int64_t extent = 0;
};

// Cuts `name` along `dim` into parts whose extents add up to its own. With `groups`, it undoes
// Interleave.
SourcePtr Split(SourcePtr source, const std::string& name, int dim,
                const std::vector<NamedExtent>& parts, int64_t groups = 1);

// Lays `parts` one after the other along `dim`.
SourcePtr Join(SourcePtr source, const std::vector<std::string>& parts, int dim,
               const std::string& name);

// Divides each part into `groups` along `dim`, and lays them group by group: q0 k0 v0 q1 k1 v1.
SourcePtr Interleave(SourcePtr source, const std::vector<std::string>& parts, int dim,
                     int64_t groups, const std::string& name);

// Joins tensors of one shape along a new first dimension.
SourcePtr Stack(SourcePtr source, const std::vector<std::string>& parts, const std::string& name);

// The reverse: one name for each index of the first dimension.
SourcePtr Unstack(SourcePtr source, const std::string& name, const std::vector<std::string>& parts);

}  // namespace shardkeep
