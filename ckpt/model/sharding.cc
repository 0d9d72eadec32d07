#include "ckpt/model/sharding.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/model/tensor.h"

namespace shardkeep {
namespace {

using Part = Sharding::Part;

[[noreturn]] void Refuse(const Sharding& sharding, const std::string& what) {
  const std::string name = sharding.tensors.empty() ? "" : sharding.tensors[0].name;
  Fail(ErrorKind::kInvalidArgument, "the local array {} of {} {}.",
       FormatShape(sharding.local_shape), Quoted(name), what);
}

int64_t ExtentOf(const Sharding& sharding, int dim) {
  if (dim < 0 || dim >= std::ssize(sharding.local_shape)) {
    Refuse(sharding, fmt::format("has no dimension {}", dim));
  }
  return sharding.local_shape[dim];
}

template <typename Function>
void ForEachPart(Sharding& sharding, Function function) {
  for (Sharding::Tensor& tensor : sharding.tensors) {
    for (Part& part : tensor.parts) function(part);
  }
}

// Appends what lies in `range` of the local dimension `axis`. The dimensions of `part` that move
// along that axis are nested like digits, so what is kept is a flat range over them.
void NarrowPart(const Part& part, int axis, Range range, std::vector<Part>& kept) {
  std::vector<size_t> digits;
  for (size_t d = 0; d < part.axes.size(); ++d) {
    if (part.axes[d] == axis && part.box.shape[d] > 1) digits.push_back(d);
  }
  std::ranges::sort(digits, [&](size_t a, size_t b) { return part.steps[a] > part.steps[b]; });
  Dims shape;
  for (const size_t d : digits) shape.push_back(part.box.shape[d]);
  const Dims strides = RowMajorStrides(shape);

  const auto count_before = [&](int64_t position) {
    int64_t left = position - part.origin[axis];
    int64_t count = 0;
    for (size_t i = 0; i < digits.size() && left > 0; ++i) {
      const int64_t index = left / part.steps[digits[i]];
      if (index >= shape[i]) return count + shape[i] * strides[i];
      count += index * strides[i];
      left -= index * part.steps[digits[i]];
    }
    return count + (left > 0 ? 1 : 0);
  };

  const Range flat{count_before(range.begin), count_before(range.end)};
  for (const Box& box : FlatRangeBoxes(WholeBox(shape), flat)) {
    Part& next = kept.emplace_back(part);
    next.origin[axis] -= range.begin;
    for (size_t i = 0; i < digits.size(); ++i) {
      next.box.offset[digits[i]] += box.offset[i];
      next.box.shape[digits[i]] = box.shape[i];
      next.origin[axis] += box.offset[i] * part.steps[digits[i]];
    }
  }
}

}  // namespace

Sharding Whole(std::string name, const Dims& shape) {
  return Slice(std::move(name), shape, WholeBox(shape));
}

Sharding Slice(std::string name, const Dims& shape, const Box& box) {
  const TensorInfo tensor{.name = name, .shape = shape};
  CheckTensor(tensor);
  CheckBox(tensor, box);
  Sharding sharding{box.shape, {{std::move(name), shape, {}}}};
  if (ElementCount(box.shape) > 0) {
    Dims axes(shape.size());
    std::iota(axes.begin(), axes.end(), 0);
    sharding.tensors[0].parts.push_back({box, Dims(shape.size(), 0), axes, Dims(shape.size(), 1)});
  }
  return sharding;
}

Sharding Narrow(Sharding from, int dim, int64_t begin, int64_t end) {
  if (end > ExtentOf(from, dim) || begin < 0 || begin > end) {
    Refuse(from, fmt::format("has no range {}:{} in dimension {}", begin, end, dim));
  }
  for (Sharding::Tensor& tensor : from.tensors) {
    std::vector<Part> kept;
    for (const Part& part : tensor.parts) NarrowPart(part, dim, {begin, end}, kept);
    tensor.parts = std::move(kept);
  }
  from.local_shape[dim] = end - begin;
  return from;
}

Range ChunkRange(int64_t extent, int64_t count, int64_t index) {
  if (index < 0 || index >= count) {
    Fail(ErrorKind::kInvalidArgument, "there is no chunk {} among {}.", index, count);
  }
  const int64_t size = CeilDiv(extent, count);
  return {std::min(extent, size * index), std::min(extent, size * (index + 1))};
}

Sharding EvenSplit(Sharding from, int dim, int64_t count, int64_t index) {
  const Range range = ChunkRange(ExtentOf(from, dim), count, index);
  return Narrow(std::move(from), dim, range.begin, range.end);
}

Sharding UnevenSplit(Sharding from, int dim, const Dims& sizes, int64_t index) {
  if (std::reduce(sizes.begin(), sizes.end()) != ExtentOf(from, dim) || index < 0 ||
      index >= std::ssize(sizes)) {
    Refuse(from, fmt::format("cannot give chunk {} of the sizes {} in dimension {}", index,
                             FormatShape(sizes), dim));
  }
  const int64_t begin = std::reduce(sizes.begin(), sizes.begin() + index);
  return Narrow(std::move(from), dim, begin, begin + sizes[index]);
}

Sharding Fused(int dim, const std::vector<Sharding>& members) {
  if (members.empty()) Fail(ErrorKind::kInvalidArgument, "there are no arrays to fuse.");
  Sharding fused{members[0].local_shape, {}};
  std::map<std::string, size_t> known;
  int64_t extent = 0;
  for (Sharding member : members) {
    const int64_t own_extent = ExtentOf(member, dim);
    fused.local_shape[dim] = own_extent;
    if (member.local_shape != fused.local_shape) {
      Refuse(member, fmt::format("cannot follow one of shape {} in dimension {}",
                                 FormatShape(members[0].local_shape), dim));
    }
    ForEachPart(member, [&](Part& part) { part.origin[dim] += extent; });
    for (const Sharding::Tensor& tensor : member.tensors) {
      const auto [entry, is_new] = known.emplace(tensor.name, fused.tensors.size());
      if (is_new) fused.tensors.push_back({tensor.name, tensor.shape, {}});
      Sharding::Tensor& merged = fused.tensors[entry->second];
      if (merged.shape != tensor.shape) Refuse(member, "gives one tensor a second global shape");
      merged.parts.insert(merged.parts.end(), tensor.parts.begin(), tensor.parts.end());
    }
    extent += own_extent;
  }
  fused.local_shape[dim] = extent;
  return fused;
}

Sharding Interleaved(int dim, int64_t groups, const std::vector<Sharding>& members) {
  std::vector<Sharding> order;
  for (int64_t group = 0; group < groups; ++group) {
    for (const Sharding& member : members) {
      if (ExtentOf(member, dim) % groups != 0) {
        Refuse(member, fmt::format("does not divide into {} groups in dimension {}", groups, dim));
      }
      order.push_back(EvenSplit(member, dim, groups, group));
    }
  }
  return Fused(dim, order);
}

Sharding Transposed(Sharding from, int dim_a, int dim_b) {
  const int64_t extent_a = ExtentOf(from, dim_a);
  from.local_shape[dim_a] = ExtentOf(from, dim_b);
  from.local_shape[dim_b] = extent_a;
  ForEachPart(from, [&](Part& part) {
    std::swap(part.origin[dim_a], part.origin[dim_b]);
    for (int64_t& axis : part.axes) {
      if (axis == dim_a || axis == dim_b) axis = dim_a + dim_b - axis;
    }
  });
  return from;
}

Sharding Padded(Sharding from, int dim, int64_t extent) {
  if (extent < ExtentOf(from, dim)) {
    Refuse(from, fmt::format("is already longer than {} in dimension {}", extent, dim));
  }
  from.local_shape[dim] = extent;
  return from;
}

Sharding Flattened(Sharding from) {
  const Box local = WholeBox(from.local_shape);
  const Dims strides = RowMajorStrides(from.local_shape);
  ForEachPart(from, [&](Part& part) {
    part.origin = {FlatIndex(local, part.origin)};
    for (size_t d = 0; d < part.axes.size(); ++d) {
      part.steps[d] *= strides[part.axes[d]];
      part.axes[d] = 0;
    }
  });
  from.local_shape = {from.size()};
  return from;
}

Sharding FlatRange(Sharding from, int64_t begin, int64_t end) {
  const int64_t padded = std::max(from.size(), end);
  return Narrow(Padded(Flattened(std::move(from)), 0, padded), 0, begin, end);
}

Sharding Prefixed(Sharding from, const std::string& prefix) {
  for (Sharding::Tensor& tensor : from.tensors) tensor.name.insert(0, prefix);
  return from;
}

}  // namespace shardkeep
