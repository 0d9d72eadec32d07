#include "convert/formats/hdf5/survey.h"

#include <algorithm>
#include <limits>

#include "ckpt/base/archive.h"
#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/containers/stored/elements.h"
#include "convert/formats/hdf5/confinement.h"
#include "convert/formats/hdf5/walk.h"

namespace shardkeep {

// These encodings only pass from the child process to its parent, and are no part of any file
// format.
template <typename Archive>
void serialize(Archive& archive, Hdf5Filter& filter) {
  archive(filter.id, filter.name, filter.parameter);
}

template <typename Archive>
void serialize(Archive& archive, Hdf5Chunk& chunk) {
  archive(chunk.cell, chunk.bytes.begin, chunk.bytes.end, chunk.skipped_filters);
}

template <typename Archive>
void serialize(Archive& archive, Hdf5Array& array) {
  archive(array.path, array.dtype, array.big_endian, array.shape, array.layout, array.bytes.begin,
          array.bytes.end, array.values, array.chunk_shape, array.filters, array.chunks,
          array.own_name, array.own_dtype, array.own_shape);
}

template <typename Archive>
void serialize(Archive& archive, Hdf5Survey::Dataset& dataset) {
  archive(dataset.path, dataset.array);
}

template <typename Archive>
void serialize(Archive& archive, Hdf5Survey::Object& object) {
  archive(object.path, object.attribute, object.is_bytes, object.stored);
}

template <typename Archive>
void serialize(Archive& archive, Hdf5Survey::Omission& omission) {
  archive(omission.path, omission.reason);
}

template <typename Archive>
void serialize(Archive& archive, Hdf5Survey& survey) {
  archive(survey.arrays, survey.datasets, survey.objects, survey.omissions, survey.bookkeeping,
          survey.object_bytes.begin, survey.object_bytes.end);
}

namespace {

using DataLayout = Hdf5Array::DataLayout;

// Checks a survey. It comes from a process that a damaged file may have confused, so nothing in it
// is trusted.
class Checker {
 public:
  explicit Checker(int64_t file_bytes) : file_bytes_(file_bytes) {}

  void Check(const Hdf5Survey& survey) {
    for (const Hdf5Array& array : survey.arrays) CheckArray(array);
    const std::string objects = "the objects";
    path_ = &objects;
    Claim(survey.object_bytes);
    for (const Hdf5Survey::Dataset& dataset : survey.datasets) {
      path_ = &dataset.path;
      Require(dataset.array < survey.arrays.size(), "has no values");
    }
    std::ranges::sort(claims_, {}, &Claimed::bytes);
    const auto overlap = std::ranges::adjacent_find(
        claims_, [](const Claimed& a, const Claimed& b) { return a.bytes.end > b.bytes.begin; });
    if (overlap == claims_.end()) return;
    path_ = overlap[0].path;
    Require(false, "overlaps " + Quoted(*overlap[1].path));
  }

 private:
  struct Claimed {
    Range bytes;
    const std::string* path;
  };

  void Require(bool condition, std::string_view problem) const {
    if (!condition) Fail(ErrorKind::kCorrupt, "{} {}", Quoted(*path_), problem);
  }

  void Claim(Range bytes) {
    Require(bytes.begin >= 0 && bytes.begin <= bytes.end && bytes.end <= file_bytes_,
            "lies beyond the end of the file");
    if (!bytes.empty()) claims_.push_back({bytes, path_});
  }

  void CheckArray(const Hdf5Array& array) {
    path_ = &array.path;
    Require(static_cast<int>(array.dtype) < kDTypeCount && ElementsPerPack(array.dtype) == 1 &&
                array.layout <= DataLayout::kChunked,
            "has no valid type");
    CheckHdf5Shape(array.path, array.shape);
    if (array.layout == DataLayout::kChunked) {
      CheckChunks(array);
      return;
    }
    Claim(array.bytes);
    const int64_t stored =
        array.layout == DataLayout::kCompact ? std::ssize(array.values) : array.bytes.size();
    Require(array.chunks.empty() && stored == ByteCount(array.dtype, ElementCount(array.shape)),
            fmt::format("has {} bytes, which does not fit {} {}", stored, DTypeName(array.dtype),
                        FormatShape(array.shape)));
  }

  void CheckChunks(const Hdf5Array& array) {
    CheckHdf5Shape(array.path, array.chunk_shape);
    Require(array.chunk_shape.size() == array.shape.size() && ElementCount(array.chunk_shape) > 0 &&
                std::ssize(array.values) == ByteCount(array.dtype, 1) && array.filters.size() <= 32,
            "has no valid layout");
    Require(array.chunks.empty() || array.ChunkBytes() <= std::numeric_limits<uint32_t>::max(),
            "has chunks of over 4 GiB");
    const int64_t cells = ElementCount(array.Grid());
    int64_t last = -1;
    for (const Hdf5Chunk& chunk : array.chunks) {
      Require(chunk.cell > last && chunk.cell < cells, "has a chunk in no valid place");
      last = chunk.cell;
      Claim(chunk.bytes);
      Require(
          array.filters.empty() ? chunk.bytes.size() == array.ChunkBytes() : !chunk.bytes.empty(),
          "has a chunk of the wrong size");
    }
  }

  int64_t file_bytes_;
  const std::string* path_ = nullptr;  // The path of the dataset that is being checked.
  std::vector<Claimed> claims_;
};

}  // namespace

void CheckHdf5Shape(const std::string& path, const Dims& shape) {
  if (!IsPlausibleShape(shape))
    Fail(ErrorKind::kCorrupt, "{} has the impossible shape {}", Quoted(path), FormatShape(shape));
}

Dims Hdf5Array::Grid() const {
  Dims grid(shape.size());
  std::ranges::transform(shape, chunk_shape, grid.begin(), CeilDiv);
  return grid;
}

Box Hdf5Array::CellBox(int64_t cell) const {
  Box box = WholeBox(chunk_shape);
  for (size_t d = shape.size(); d-- > 0;) {
    const int64_t count = CeilDiv(shape[d], chunk_shape[d]);
    box.offset[d] = cell % count * chunk_shape[d];
    cell /= count;
  }
  return box;
}

int64_t Hdf5Array::ChunkBytes() const { return ByteCount(dtype, ElementCount(chunk_shape)); }

Hdf5Survey SurveyHdf5(const ReadableFile& file) {
  try {
    Hdf5Survey survey;
    Decode(RunConfined(file, [](ConfinedFile& input) { return Encode(WalkHdf5(input)); }), survey);
    Checker(file.info().size_bytes).Check(survey);
    return survey;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kCorrupt) throw;
    FailBecause(error, "{}: this HDF5 file is damaged: {}. Download or copy it again.", file.path(),
                error.message());
  }
}

}  // namespace shardkeep
