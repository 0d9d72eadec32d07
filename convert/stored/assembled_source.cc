#include <algorithm>
#include <array>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/stored/assembly_parts.h"
#include "convert/stored/record.h"

namespace shardkeep {
namespace {

using Parts = Assembly::Parts;

// As Intersect, which allocates. A tensor can have thousands of pieces, and is read in many tiles.
bool Overlap(const Box& a, const Box& b) {
  for (size_t d = 0; d < a.shape.size(); ++d) {
    if (a.offset[d] >= b.offset[d] + b.shape[d] || b.offset[d] >= a.offset[d] + a.shape[d])
      return false;
  }
  return true;
}

class StoredIntegrity final : public Integrity {
 public:
  StoredIntegrity(std::shared_ptr<const Parts> parts,
                  std::shared_ptr<std::weak_ptr<const Source>> source)
      : parts_(std::move(parts)),
        source_(std::move(source)),
        first_records_(parts_->files->Records()) {}

  void FinishReads(const ReadOptions& options) const override {
    for (const std::shared_ptr<Record>& record : files().Records()) {
      if (record->seen().IsStarted()) files().Finish(record, options);
    }
  }

  std::vector<IntegrityCheck> Checks(bool quick) const override {
    std::vector<IntegrityCheck> checks;
    for (const auto& entry : parts_->tensors) {
      const Parts::Tensor& tensor = entry.second;
      for (const Parts::Piece& piece : tensor.pieces) {
        if (!piece.is_lazy()) continue;
        const auto run = [this, &tensor, &piece, quick](const ReadOptions& options) {
          const StoredArray& array = piece.Locate(tensor.info);
          if (!quick) files().Finish(array.record, options);
        };
        const int64_t bytes =
            ElementCount(piece.box().shape) * BitsPerElement(tensor.info.dtype) / 8;
        checks.push_back({files().PathOf(piece.file()), run, entry.first, quick ? 0 : bytes});
      }
    }
    if (quick) return checks;
    for (const std::shared_ptr<Record>& record : first_records_) {
      checks.push_back(
          {record->path(),
           [this, record](const ReadOptions& options) { files().Finish(record, options); },
           record->name(), record->size_bytes});
    }
    for (const Parts::Check& check : parts_->checks) {
      checks.push_back({files().PathOf(check.file),
                        [this, &check](const ReadOptions&) { check.run(*SourcePtr(*source_)); },
                        check.name, 0, true});
    }
    return checks;
  }

  Coverage coverage() const override {
    Coverage coverage{.some_checked = files().HasCheckedIndex()};
    for (const std::shared_ptr<Record>& record : files().Records()) {
      // A configuration or a tokenizer that lies beside a checkpoint is no part of the format.
      const RecordPlace& place = record->place();
      if (!place.crc32 && place.bytes.size() == files().SizeOf(place.file)) continue;
      (place.crc32 ? coverage.some_checked : coverage.some_unchecked) = true;
    }
    return coverage;
  }

 private:
  const FileSet& files() const { return *parts_->files; }

  std::shared_ptr<const Parts> parts_;
  std::shared_ptr<std::weak_ptr<const Source>> source_;
  std::vector<std::shared_ptr<Record>> first_records_;  // Those of lazy chunks come later.
};

class AssembledSource final : public Source {
 public:
  AssembledSource(Contents contents, std::shared_ptr<const Parts> parts)
      : Source(std::move(contents)), parts_(std::move(parts)) {
    for (const TensorInfo& tensor : tensors()) {
      tensors_.push_back(&parts_->tensors.at(tensor.alias_of.value_or(tensor.name)));
    }
  }

  std::vector<PiecePlace> PlacesOf(size_t tensor) const override {
    std::vector<PiecePlace> places;
    for (const Parts::Piece& piece : tensors_[tensor]->pieces)
      places.push_back({piece.box(), piece.file()});
    return places;
  }

  // A tensor's chunks were all cut from tensors that lay alike.
  bool IsTransposed(size_t tensor) const override {
    const Parts::Tensor& stored = *tensors_[tensor];
    return !stored.pieces.empty() && shardkeep::IsTransposed(stored.pieces[0].Locate(stored.info));
  }

 private:
  void DoRead(std::span<const TensorRead> reads, const ReadOptions& options) const override {
    std::vector<ArrayRead> array_reads;
    for (const auto& [number, wanted] : reads) {
      const Parts::Tensor& tensor = *tensors_[number];
      for (const Parts::Piece& piece : tensor.pieces) {
        if (!Overlap(piece.box(), wanted.box)) continue;
        Box common = Intersect(piece.box(), wanted.box).value();
        void* data = SubPiece(wanted, tensor.info.dtype, common).data;
        for (size_t d = 0; d < common.offset.size(); ++d) common.offset[d] -= piece.box().offset[d];
        array_reads.push_back({Slice(piece.Locate(tensor.info), common), data, wanted.strides});
      }
    }
    parts_->files->Read(array_reads, options);
  }

  void DoReadObject(size_t number, int64_t offset, MutableByteSpan out) const override {
    const Parts::Object& object = parts_->objects.at(objects()[number].name);
    if (object.record) {
      const ArrayRead read{
          {object.record, DType::kU8, offset, {std::ssize(out)}, {1}}, out.data(), {1}};
      parts_->files->Read({&read, 1});
    } else {
      std::memcpy(out.data(), object.stored.data() + offset, out.size());
    }
  }

  std::shared_ptr<const Parts> parts_;
  std::vector<const Parts::Tensor*> tensors_;
};

}  // namespace

Parts::Piece::Piece(Chunk chunk)
    : box_(std::move(chunk.box)),
      file_(chunk.array.record->place().file),
      array_(std::move(chunk.array)) {}

Parts::Piece::Piece(LazyChunk chunk)
    : box_(std::move(chunk.box)), file_(chunk.file), locate_(std::move(chunk.locate)) {}

const StoredArray& Parts::Piece::Locate(const TensorInfo& tensor) const {
  if (!locate_) return array_;
  // A lock for each piece would add a tenth to the memory of millions of them.
  static std::array<std::mutex, 61> locks;
  const std::lock_guard lock(locks[reinterpret_cast<uintptr_t>(this) % locks.size()]);
  if (array_.record) return array_;
  StoredArray array = locate_();
  if (array.dtype != tensor.dtype || array.shape != box_.shape) {
    Fail(ErrorKind::kCorrupt,
         "{}: the piece {} of tensor {} should be {}, but is {}. The files may be from different "
         "saves; copy them again.",
         array.record->path(), FormatBox(box_), Quoted(tensor.name),
         FormatType({"", tensor.dtype, box_.shape}), FormatType({"", array.dtype, array.shape}));
  }
  array.record->NameAfter(tensor.name);
  array_ = std::move(array);
  return array_;
}

SourcePtr MakeAssembledSource(std::shared_ptr<const Parts> parts,
                              std::shared_ptr<std::weak_ptr<const Source>> shown) {
  constexpr int64_t kBytesPerLocatedPiece = 640;
  Contents contents = parts->contents;
  contents.files = parts->files->List();
  for (const auto& [name, tensor] : parts->tensors) {
    contents.tensors.push_back(tensor.info);
    contents.index_memory_bytes +=
        kBytesPerLocatedPiece * std::ranges::count_if(tensor.pieces, &Parts::Piece::is_lazy);
  }
  for (const auto& [name, object] : parts->objects) contents.objects.push_back(object.info);
  contents.integrity = std::make_shared<StoredIntegrity>(parts, std::move(shown));
  return std::make_shared<AssembledSource>(std::move(contents), std::move(parts));
}

}  // namespace shardkeep
