#include "convert/transform/geometry.h"

#include <algorithm>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/memory/run_map.h"
#include "convert/transform/derivation.h"

namespace shardkeep {
namespace {

void Require(bool holds, const Source& source, const TensorInfo& tensor, std::string_view action) {
  if (holds) return;
  Fail(ErrorKind::kInvalidArgument, "{}: tensor {} is {}, and cannot be {}.", source.path(),
       Quoted(tensor.name), FormatType(tensor), action);
}

void RequireDimension(const Source& source, const TensorInfo& tensor, int dim) {
  Require(dim >= 0 && dim < std::ssize(tensor.shape), source, tensor,
          fmt::format("rearranged in dimension {}", dim));
}

// A stretch of a derived tensor along one dimension, and where it starts in a base tensor.
struct Band {
  Range range;
  size_t base = 0;
  int64_t base_begin = 0;
};

Derivation::Mapping BandMapping(DType dtype, int dim, std::vector<Band> bands) {
  return
      [dtype, dim, bands = std::move(bands)](const Piece& wanted, std::vector<TensorRead>& reads) {
        const Range span{wanted.box.offset[dim], wanted.box.offset[dim] + wanted.box.shape[dim]};
        for (const Band& band : bands) {
          const Range common = Intersect(span, band.range);
          if (common.empty()) continue;
          Box box = wanted.box;
          box.offset[dim] = common.begin;
          box.shape[dim] = common.size();
          Piece piece = SubPiece(wanted, dtype, box);
          piece.box.offset[dim] += band.base_begin - band.range.begin;
          reads.push_back({band.base, std::move(piece)});
        }
      };
}

// Returns the mapping that reads the tensor `base`, at `index`, as if it had `shape`. Each stretch
// that is contiguous both in the tensor and in the caller's memory is read as a few boxes.
Derivation::Mapping FlatMapping(const TensorInfo& base, size_t index, const Dims& shape) {
  return [dtype = base.dtype, whole = WholeBox(base.shape), index, shape](
             const Piece& wanted, std::vector<TensorRead>& reads) {
    const RunMap map(dtype, wanted.box.shape, RowMajorStrides(shape), wanted.strides);
    const int64_t start = FlatIndex(WholeBox(shape), wanted.box.offset);
    const int bits = BitsPerElement(dtype);
    map.ForEachRun({0, map.size_bytes()}, [&](int64_t from, int64_t to, int64_t size) {
      std::byte* next = static_cast<std::byte*>(wanted.data) + to;
      for (const Box& box :
           FlatRangeBoxes(whole, {start + from * 8 / bits, start + (from + size) * 8 / bits})) {
        reads.push_back({index, DensePiece(box, next)});
        next += ByteCount(dtype, ElementCount(box.shape));
      }
    });
  };
}

Dims WithoutFirst(const Dims& values) { return {values.begin() + 1, values.end()}; }

Dims WithFirst(int64_t first, Dims values) {
  values.insert(values.begin(), first);
  return values;
}

// Takes the tensors `parts` out of `derivation`, and returns their indices. They must have one
// dtype and one shape, except along `dim`. If `dim` is -1, the shapes must be equal.
std::vector<size_t> TakeAlike(Derivation& derivation, const std::vector<std::string>& parts,
                              int dim) {
  const Source& source = *derivation.base;
  if (parts.empty())
    Fail(ErrorKind::kInvalidArgument, "{}: there are no tensors to join.", source.path());
  std::vector<size_t> indices;
  for (const std::string& part : parts) {
    indices.push_back(derivation.Take(part));
    const TensorInfo& first = source.tensors()[indices.front()];
    const TensorInfo& next = source.tensors()[indices.back()];
    bool alike = next.dtype == first.dtype && next.shape.size() == first.shape.size();
    for (int d = 0; alike && d < std::ssize(next.shape); ++d) {
      alike = d == dim || next.shape[d] == first.shape[d];
    }
    Require(alike, source, next,
            fmt::format("joined with {}, which is {}", Quoted(first.name), FormatType(first)));
  }
  return indices;
}

bool AnyTransposed(const Source& source, const std::vector<size_t>& indices) {
  return std::ranges::any_of(indices, [&](size_t index) { return source.IsTransposed(index); });
}

}  // namespace

SourcePtr Transpose(SourcePtr source, const std::string& name, int dim_a, int dim_b) {
  Derivation derivation(std::move(source));
  const size_t index = derivation.Take(name);
  const TensorInfo& tensor = derivation.base->tensors()[index];
  RequireDimension(*derivation.base, tensor, dim_a);
  RequireDimension(*derivation.base, tensor, dim_b);
  Require(ElementsPerPack(tensor.dtype) == 1, *derivation.base, tensor, "transposed, being packed");
  Dims shape = tensor.shape;
  std::swap(shape[dim_a], shape[dim_b]);
  const bool moves_rows = dim_a != dim_b && std::max(dim_a, dim_b) + 1 == std::ssize(shape);
  // A second transposition is certain to undo the first only if the tensor is a matrix.
  const bool was_transposed = derivation.base->IsTransposed(index);
  const bool is_transposed = moves_rows ? !was_transposed || shape.size() > 2 : was_transposed;
  const auto mapping = [=](Piece piece, std::vector<TensorRead>& reads) {
    for (Dims* dims : {&piece.box.offset, &piece.box.shape, &piece.strides}) {
      std::swap((*dims)[dim_a], (*dims)[dim_b]);
    }
    reads.push_back({index, std::move(piece)});
  };
  derivation.Add(name, tensor.dtype, shape, mapping, is_transposed);
  return std::move(derivation).Finish();
}

SourcePtr Reshape(SourcePtr source, const std::string& name, const Dims& shape) {
  Derivation derivation(std::move(source));
  const size_t index = derivation.Take(name);
  const TensorInfo& tensor = derivation.base->tensors()[index];
  CheckTensor({name, tensor.dtype, shape});
  Require(ElementCount(shape) == ElementCount(tensor.shape), *derivation.base, tensor,
          "reshaped to " + FormatShape(shape));
  derivation.Add(name, tensor.dtype, shape, FlatMapping(tensor, index, shape),
                 derivation.base->IsTransposed(index));
  return std::move(derivation).Finish();
}

SourcePtr Split(SourcePtr source, const std::string& name, int dim,
                const std::vector<NamedExtent>& parts, int64_t groups) {
  Derivation derivation(std::move(source));
  const size_t index = derivation.Take(name);
  const TensorInfo& tensor = derivation.base->tensors()[index];
  RequireDimension(*derivation.base, tensor, dim);
  int64_t before = 0;
  for (const auto& [part, extent] : parts) {
    Require(
        groups > 0 && extent >= 0 && extent % groups == 0 && extent <= tensor.shape[dim] - before,
        *derivation.base, tensor,
        fmt::format("split to give {} an extent of {}", Quoted(part), extent));
    std::vector<Band> bands;
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t step = extent / groups;
      bands.push_back({{group * step, (group + 1) * step},
                       index,
                       group * (tensor.shape[dim] / groups) + before / groups});
    }
    Dims shape = tensor.shape;
    shape[dim] = extent;
    derivation.Add(part, tensor.dtype, shape, BandMapping(tensor.dtype, dim, std::move(bands)),
                   derivation.base->IsTransposed(index));
    before += extent;
  }
  Require(before == tensor.shape[dim], *derivation.base, tensor,
          fmt::format("split into extents that add up to {}", before));
  return std::move(derivation).Finish();
}

SourcePtr Join(SourcePtr source, const std::vector<std::string>& parts, int dim,
               const std::string& name) {
  return Interleave(std::move(source), parts, dim, 1, name);
}

SourcePtr Interleave(SourcePtr source, const std::vector<std::string>& parts, int dim,
                     int64_t groups, const std::string& name) {
  Derivation derivation(std::move(source));
  const std::vector<size_t> indices = TakeAlike(derivation, parts, dim);
  const TensorInfo& first = derivation.base->tensors()[indices.front()];
  RequireDimension(*derivation.base, first, dim);
  const std::string action = fmt::format("divided into {} groups", groups);
  Require(groups > 0, *derivation.base, first, action);
  Dims shape = first.shape;
  shape[dim] = 0;
  std::vector<Band> bands;
  for (int64_t group = 0; group < groups; ++group) {
    for (const size_t index : indices) {
      const TensorInfo& part = derivation.base->tensors()[index];
      Require(part.shape[dim] % groups == 0, *derivation.base, part, action);
      const int64_t step = part.shape[dim] / groups;
      bands.push_back({{shape[dim], shape[dim] + step}, index, group * step});
      shape[dim] += step;
    }
  }
  derivation.Add(name, first.dtype, shape, BandMapping(first.dtype, dim, std::move(bands)),
                 AnyTransposed(*derivation.base, indices));
  return std::move(derivation).Finish();
}

SourcePtr Stack(SourcePtr source, const std::vector<std::string>& parts, const std::string& name) {
  Derivation derivation(std::move(source));
  const std::vector<size_t> indices = TakeAlike(derivation, parts, -1);
  const TensorInfo& first = derivation.base->tensors()[indices.front()];
  derivation.Add(
      name, first.dtype, WithFirst(std::ssize(parts), first.shape),
      [indices, dtype = first.dtype](const Piece& wanted, std::vector<TensorRead>& reads) {
        const Box box{WithoutFirst(wanted.box.offset), WithoutFirst(wanted.box.shape)};
        for (int64_t i = 0; i < wanted.box.shape[0]; ++i) {
          void* data =
              static_cast<std::byte*>(wanted.data) + ByteCount(dtype, i * wanted.strides[0]);
          reads.push_back(
              {indices[wanted.box.offset[0] + i], {box, data, WithoutFirst(wanted.strides)}});
        }
      },
      AnyTransposed(*derivation.base, indices));
  return std::move(derivation).Finish();
}

SourcePtr Unstack(SourcePtr source, const std::string& name,
                  const std::vector<std::string>& parts) {
  Derivation derivation(std::move(source));
  const size_t index = derivation.Take(name);
  const TensorInfo& tensor = derivation.base->tensors()[index];
  Require(!tensor.shape.empty() && tensor.shape[0] == std::ssize(parts), *derivation.base, tensor,
          "unstacked into " + Counted(std::ssize(parts), "tensor"));
  for (int64_t i = 0; i < std::ssize(parts); ++i) {
    derivation.Add(
        parts[i], tensor.dtype, WithoutFirst(tensor.shape),
        [index, i](const Piece& wanted, std::vector<TensorRead>& reads) {
          const Box box{WithFirst(i, wanted.box.offset), WithFirst(1, wanted.box.shape)};
          reads.push_back({index, {box, wanted.data, WithFirst(0, wanted.strides)}});
        },
        derivation.base->IsTransposed(index));
  }
  return std::move(derivation).Finish();
}

}  // namespace shardkeep
