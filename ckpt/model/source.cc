#include "ckpt/model/source.h"

#include <algorithm>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/model/integrity.h"
#include "ckpt/model/value_codec.h"

namespace shardkeep {
namespace {

template <typename T>
void SortByName(std::vector<T>& entries, const std::string& path, std::string_view what) {
  if (!std::ranges::is_sorted(entries, {}, &T::name)) std::ranges::sort(entries, {}, &T::name);
  const auto twice = std::ranges::adjacent_find(entries, {}, &T::name);
  if (twice != entries.end()) {
    Fail(ErrorKind::kInvalidArgument, "{}: two {} would be named {}. Give them different names.",
         path, what, Quoted(twice->name));
  }
}

template <typename T>
std::optional<size_t> FindByName(const std::vector<T>& entries, std::string_view name) {
  const auto found =
      std::ranges::partition_point(entries, [&](const T& entry) { return entry.name < name; });
  if (found == entries.end() || found->name != name) return std::nullopt;
  return found - entries.begin();
}

}  // namespace

bool IsFileObject(const ObjectInfo& object) {
  return object.is_bytes && object.name.starts_with(kFilePrefix);
}

bool CanHold(ObjectSupport support, const ObjectInfo& object) {
  return support == ObjectSupport::kAll ||
         (support == ObjectSupport::kFiles && IsFileObject(object));
}

int64_t Contents::TensorBytes() const {
  int64_t bytes = 0;
  for (const TensorInfo& tensor : tensors) bytes += tensor.alias_of ? 0 : tensor.size_bytes();
  return bytes;
}

Source::Source(Contents contents) : contents_(std::move(contents)) {
  SortByName(contents_.tensors, contents_.path, "tensors");
  SortByName(contents_.objects, contents_.path, "objects");
}

std::optional<size_t> Source::FindTensor(std::string_view name) const {
  return FindByName(tensors(), name);
}

std::optional<size_t> Source::FindObject(std::string_view name) const {
  return FindByName(objects(), name);
}

size_t Source::TensorIndex(std::string_view name) const {
  if (const auto index = FindTensor(name)) return *index;
  Fail(ErrorKind::kNotFound, "{}: there is no tensor {}. 'shardkeep inspect' lists the names.",
       path(), Quoted(name));
}

size_t Source::ObjectIndex(std::string_view name) const {
  if (const auto index = FindObject(name)) return *index;
  Fail(ErrorKind::kNotFound, "{}: there is no object {}. 'shardkeep inspect' lists the names.",
       path(), Quoted(name));
}

std::vector<PiecePlace> Source::PlacesIn(size_t tensor, const Box& within) const {
  std::vector<PiecePlace> places = PlacesOf(tensor);
  std::erase_if(places, [&](const PiecePlace& place) { return !Intersect(place.box, within); });
  return places;
}

void Source::Read(std::span<const TensorRead> reads, const ReadOptions& options) const {
  std::vector<TensorRead> checked;
  checked.reserve(reads.size());
  for (const TensorRead& read : reads) {
    const TensorInfo& tensor = tensors().at(read.tensor);
    CheckPiece(tensor, read.piece);
    if (ElementCount(read.piece.box.shape) == 0) continue;
    checked.push_back({tensor.alias_of ? TensorIndex(*tensor.alias_of) : read.tensor, read.piece});
  }
  if (!checked.empty()) DoRead(checked, options);
}

void Source::FinishReads(const ReadOptions& options) const {
  if (contents_.integrity) contents_.integrity->FinishReads(options);
  if (contents_.require_unchanged) contents_.require_unchanged();
}

void Source::ReadObjectBytes(size_t object, int64_t offset, MutableByteSpan out) const {
  const ObjectInfo& info = objects().at(object);
  if (offset < 0 || std::ssize(out) > info.size_bytes - offset) {
    Fail(ErrorKind::kInvalidArgument, "{}: object {} has {} bytes, not {} from offset {}.", path(),
         Quoted(info.name), info.size_bytes, out.size(), offset);
  }
  if (!out.empty()) DoReadObject(object, offset, out);
}

Value Source::ReadObject(std::string_view name) const {
  const size_t index = ObjectIndex(name);
  const ObjectInfo& info = objects()[index];
  std::string stored(info.size_bytes, '\0');
  ReadObjectBytes(index, 0, AsMutableBytes(stored));
  if (info.is_bytes) return Value::Bytes(std::move(stored));
  try {
    return DecodeValue(stored);
  } catch (const Error& error) {
    FailBecause(error, "{}: object {} cannot be decoded: {}.", path(), Quoted(name),
                error.message());
  }
}

}  // namespace shardkeep
