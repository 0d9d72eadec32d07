// Transforms that rearrange the elements of tensors. Each returns a new Source in which the results
// replace the tensors that they are made from, and all else stays as it is. No data is read until
// the result is read, and then only the part that is asked for.
//
// All of them throw Error: kNotFound if `source` has no tensor of a given name, and
// kInvalidArgument if shapes or dtypes do not fit, or if a result's name is taken. Dimensions count
// from 0, and cannot be negative.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ckpt/model/source.h"

namespace shardkeep {

// Swaps the dimensions `dim_a` and `dim_b` of the tensor `name`, as torch.transpose does. Dtypes of
// less than a byte cannot be transposed.
SourcePtr Transpose(SourcePtr source, const std::string& name, int dim_a = 0, int dim_b = 1);

// Gives the tensor `name` a new `shape` with the same number of elements, which keep their
// row-major order. Unlike in torch.reshape, no extent may be -1.
SourcePtr Reshape(SourcePtr source, const std::string& name, const Dims& shape);

// One of the tensors that Split makes: its name, and its size along the dimension that is cut.
struct NamedExtent {
  std::string name;
  int64_t extent = 0;
};

// Cuts the tensor `name` along `dim` into `parts`, whose extents must add up to its own, as
// torch.split does. If `groups` is more than 1, it undoes Interleave, and each extent must be a
// multiple of `groups`.
SourcePtr Split(SourcePtr source, const std::string& name, int dim,
                const std::vector<NamedExtent>& parts, int64_t groups = 1);

// Concatenates the tensors `parts` along `dim` into the tensor `name`, as torch.cat does. They must
// have one dtype, and the same extents in all other dimensions.
SourcePtr Join(SourcePtr source, const std::vector<std::string>& parts, int dim,
               const std::string& name);

// Concatenates the tensors `parts` along `dim` into the tensor `name`, group by group. Each part is
// divided into `groups` equal slices, and the result has the first slice of every part, then the
// second of every part, and so on. So q, k and v in two groups become q0 k0 v0 q1 k1 v1.
SourcePtr Interleave(SourcePtr source, const std::vector<std::string>& parts, int dim,
                     int64_t groups, const std::string& name);

// Stacks the tensors `parts`, which must have one shape and dtype, along a new first dimension into
// the tensor `name`, as torch.stack does.
SourcePtr Stack(SourcePtr source, const std::vector<std::string>& parts, const std::string& name);

// Cuts the tensor `name` into one tensor for each index of its first dimension, as torch.unbind
// does. `parts` has their names, and must be as long as that dimension.
SourcePtr Unstack(SourcePtr source, const std::string& name, const std::vector<std::string>& parts);

}  // namespace shardkeep
