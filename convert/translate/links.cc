#include "convert/translate/links.h"

#include <algorithm>
#include <map>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"

namespace shardkeep {
namespace {

using Links = std::shared_ptr<const std::vector<Link>>;

void Transpose(Piece& piece) {
  for (Dims* dims : {&piece.box.offset, &piece.box.shape, &piece.strides})
    std::ranges::reverse(*dims);
}

// Returns the part of `wanted` that lies in the matrix at `end`, without the leading dimensions and
// with the rows first. Returns nothing if `wanted` does not touch that matrix.
std::optional<Piece> MatrixPiece(const Piece& wanted, DType dtype, const Link::End& end) {
  const auto leading = std::ssize(end.index);
  Box box = wanted.box;
  for (int64_t d = 0; d < leading; ++d) {
    if (end.index[d] < box.offset[d] || end.index[d] >= box.offset[d] + box.shape[d])
      return std::nullopt;
    box.offset[d] = end.index[d];
    box.shape[d] = 1;
  }
  Piece piece = SubPiece(wanted, dtype, box);
  for (Dims* dims : {&piece.box.offset, &piece.box.shape, &piece.strides})
    dims->erase(dims->begin(), dims->begin() + leading);
  if (end.is_transposed) Transpose(piece);
  return piece;
}

// Turns a `piece` of the matrix at `end` into a piece of the whole tensor. This undoes MatrixPiece.
Piece TensorPiece(Piece piece, const Link::End& end) {
  if (end.is_transposed) Transpose(piece);
  piece.box.offset.insert(piece.box.offset.begin(), end.index.begin(), end.index.end());
  piece.box.shape.insert(piece.box.shape.begin(), end.index.size(), 1);
  piece.strides.insert(piece.strides.begin(), end.index.size(), 0);
  return piece;
}

void AskForRows(const Link& link, size_t base, DType dtype, const Piece& matrix,
                std::vector<TensorRead>& reads) {
  const Range span{matrix.box.offset[0], matrix.box.offset[0] + matrix.box.shape[0]};
  for (const Link::Band& band : *link.bands) {
    const Range common = Intersect(span, {band.to_row, band.to_row + band.rows});
    const int64_t step = band.repeats ? 1 : common.size();
    for (int64_t row = common.begin; row < common.end; row += step) {
      Box box = matrix.box;
      box.offset[0] = row;
      box.shape[0] = step;
      Piece piece = SubPiece(matrix, dtype, box);
      piece.box.offset[0] = band.from_row + (band.repeats ? 0 : row - band.to_row);
      reads.push_back({base, TensorPiece(std::move(piece), link.from)});
    }
  }
}

void CheckPart(const Source& source, const TensorInfo& part, const Link& link,
               const TensorInfo& first) {
  if (part.shape != link.from.shape) {
    Fail(ErrorKind::kInvalidArgument,
         "{}: tensor {} is {}, but the model's sizes make it {}. Check that the configuration and "
         "the rules belong to this model.",
         source.path(), Quoted(part.name), FormatType(part), FormatShape(link.from.shape));
  }
  if (!IsFloat(part.dtype) || BitsPerElement(part.dtype) < 16) {
    Fail(ErrorKind::kUnsupported,
         "{}: tensor {} is {}, whose values depend on scales or other bits that would not be "
         "rearranged with it. Translate the model from floats of 16 bits or more.",
         source.path(), Quoted(part.name), FormatType(part));
  }
  if (part.dtype != first.dtype) {
    Fail(ErrorKind::kInvalidArgument,
         {{.purpose = "To give them one dtype",
           .changes = {Set(Option::kDType)},
           .needs_conversion = true}},
         "{}: tensor {} is {} and {} is {}, but they become one tensor.", source.path(),
         Quoted(part.name), DTypeName(part.dtype), Quoted(first.name), DTypeName(first.dtype));
  }
}

// Adds the tensor `name`, in which all `links` end, to `derivation`. Returns the indices of the
// `parts` that it is made of. If none of them is there, it adds and returns nothing.
std::vector<size_t> AddTensor(const Links& links, const std::map<std::string, size_t>& parts,
                              std::string name, Derivation& derivation) {
  const Source& source = *derivation.base;
  std::vector<size_t> bases;
  std::vector<std::string> missing;
  bool is_transposed = false;
  for (const Link& link : *links) {
    const auto part = parts.find(link.from.name);
    if (part == parts.end()) {
      missing.push_back(link.from.name);
      continue;
    }
    bases.push_back(part->second);
    CheckPart(source, source.tensors()[bases.back()], link, source.tensors()[bases.front()]);
    is_transposed |=
        source.IsTransposed(part->second) != (link.from.is_transposed != link.to.is_transposed);
  }
  if (bases.empty()) return bases;
  if (!missing.empty()) {
    Fail(ErrorKind::kInvalidArgument,
         {{"To leave the whole optimizer out, if these weights were frozen and so have no "
           "optimizer state",
           {Set(Option::kExclude)}}},
         "{}: tensor {} cannot be made, since there is nothing for {}. Check that the "
         "configuration belongs to this model. Even in an incomplete model, Megatron's tensors "
         "need all of their parts or none.",
         source.path(), Quoted(name), QuotedList(missing));
  }
  const DType dtype = source.tensors()[bases.front()].dtype;
  const auto mapping = [links, bases, dtype](const Piece& wanted, std::vector<TensorRead>& reads) {
    for (size_t i = 0; i < bases.size(); ++i) {
      if (const std::optional<Piece> matrix = MatrixPiece(wanted, dtype, (*links)[i].to))
        AskForRows((*links)[i], bases[i], dtype, *matrix, reads);
    }
  };
  derivation.Add(std::move(name), dtype, links->front().to.shape, mapping, is_transposed);
  return bases;
}

// Returns a key that is equal for two lists of `parts` if they are made from the same stored
// elements.
Dims OriginsOf(const Source& source, const std::vector<size_t>& parts) {
  Dims origins;
  for (const size_t part : parts) {
    const int64_t group = source.tensors()[part].read_group;
    origins.push_back(group != 0 ? -group : static_cast<int64_t>(part));
  }
  return origins;
}

}  // namespace

std::vector<Link> Reversed(std::vector<Link> links) {
  using Bands = std::shared_ptr<const std::vector<Link::Band>>;
  std::map<Bands, Bands> reversed;
  for (Link& link : links) {
    std::swap(link.from, link.to);
    Bands& known = reversed[link.bands];
    if (!known) {
      std::vector<Link::Band> bands;
      for (const Link::Band& band : *link.bands) {
        if (!band.repeats) bands.push_back({band.to_row, band.from_row, band.rows});
      }
      known = std::make_shared<const std::vector<Link::Band>>(std::move(bands));
    }
    link.bands = known;
  }
  return links;
}

void AddLinked(const std::vector<Link>& links, const SlotTable& table, const SlotNamer& namer,
               Derivation& derivation) {
  std::map<std::string, std::vector<Link>> by_target;
  for (const Link& link : links) by_target[link.to.name].push_back(link);
  int64_t last_read_group = 0;
  for (const TensorInfo& tensor : derivation.base->tensors())
    last_read_group = std::max(last_read_group, tensor.read_group);
  for (auto& [name, group] : by_target) {
    const Links shared = std::make_shared<const std::vector<Link>>(std::move(group));
    std::map<Dims, size_t> by_origin;
    for (const Slot slot : kSlots) {
      const std::vector<size_t> parts =
          AddTensor(shared, table[slot], namer(slot, name), derivation);
      if (parts.empty()) continue;
      // A weight may serve as its own master weight, or be rounded from it. The two then get the
      // same read group, so that one read serves both.
      const auto [earlier, is_first] =
          by_origin.emplace(OriginsOf(*derivation.base, parts), derivation.tensors.size() - 1);
      if (is_first) continue;
      derivation.tensors.back().info.read_group =
          derivation.tensors[earlier->second].info.read_group =
              last_read_group + 1 + static_cast<int64_t>(earlier->second);
    }
  }
}

}  // namespace shardkeep
