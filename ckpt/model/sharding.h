// Says where the elements of a rank's local array lie in the logical tensors, so that callers never
// compute boxes by hand. Start from Whole and apply what the training code did to its buffer:
//
//   // Tensor-parallel rank `t` of 2 holds [its gate rows; its up rows]...
//   Sharding mlp = Fused(0, {EvenSplit(Whole("gate", {8, 4}), 0, 2, t),
//                            EvenSplit(Whole("up", {8, 4}), 0, 2, t)});
//   // ...and ZeRO rank `z` keeps 11 elements of that, flattened.
//   state.Add(FlatRange(mlp, 11 * z, 11 * (z + 1)), DType::kF32, buffer);
//
// All functions are pure, and throw Error (kInvalidArgument) for arguments that do not fit.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ckpt/model/box.h"

namespace shardkeep {

struct Sharding {
  // A box of one tensor. Its first element is at `origin` in the local array, and a step along its
  // dimension d moves `steps[d]` places along the local dimension `axes[d]`.
  struct Part {
    Box box;
    Dims origin;
    Dims axes;
    Dims steps;
  };

  // A tensor stays listed even when no part of it is left, so that a rank that holds none of it
  // still declares it.
  struct Tensor {
    std::string name;
    Dims shape;
    std::vector<Part> parts;
  };

  Dims local_shape;
  std::vector<Tensor> tensors;

  // Returns the number of elements of the local array, including padding.
  int64_t size() const { return ElementCount(local_shape); }
};

// Describes a local array that is the entire tensor `name`.
Sharding Whole(std::string name, const Dims& shape);

// Describes a local array that is `box` of the tensor `name`, whose global shape is `shape`.
Sharding Slice(std::string name, const Dims& shape, const Box& box);

// Keeps the indices [begin, end) of the local array along `dim`.
Sharding Narrow(Sharding from, int dim, int64_t begin, int64_t end);

// Keeps chunk `index` of `count` along `dim`, as torch.chunk cuts them: the size is rounded up, so
// the last chunks may be short or empty. Five elements over four ranks are 2, 2, 1 and 0.
Sharding EvenSplit(Sharding from, int dim, int64_t count, int64_t index);

// Keeps chunk `index` of chunks with the given sizes, which add up to the extent of `dim`.
Sharding UnevenSplit(Sharding from, int dim, const Dims& sizes, int64_t index);

// Concatenates the arrays `members` along `dim`, as in a fused SwiGLU or a gradient bucket.
Sharding Fused(int dim, const std::vector<Sharding>& members);

// Divides each of `members` into `groups` equal parts along `dim`, and concatenates them group by
// group, as in Megatron's QKV: q0 k0 v0 q1 k1 v1.
Sharding Interleaved(int dim, int64_t groups, const std::vector<Sharding>& members);

// Swaps two dimensions of the local array.
Sharding Transposed(Sharding from, int dim_a = 0, int dim_b = 1);

// Lengthens `dim` to `extent`. Padding is never stored, and a load leaves it untouched.
Sharding Padded(Sharding from, int dim, int64_t extent);

// Flattens the local array into one dimension, in row-major order.
Sharding Flattened(Sharding from);

// Flattens the local array, and keeps its elements [begin, end). Whatever lies past the array's end
// is padding.
Sharding FlatRange(Sharding from, int64_t begin, int64_t end);

// Puts `prefix` in front of every tensor's name. Use it to describe optimizer state that is sharded
// as its parameter is.
Sharding Prefixed(Sharding from, const std::string& prefix);

// Returns the indices that EvenSplit keeps of a dimension of length `extent`.
Range ChunkRange(int64_t extent, int64_t count, int64_t index);

}  // namespace shardkeep
