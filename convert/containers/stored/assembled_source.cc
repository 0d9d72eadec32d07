#include <utility>

#include "ckpt/model/integrity.h"
#include "convert/containers/stored/assembly_parts.h"
#include "convert/containers/stored/joint_check.h"
#include "convert/containers/stored/record.h"

namespace shardkeep {
namespace {

using Parts = Assembly::Parts;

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

  void CheckReadsTogether(const ReadOptions& options, const Group& group) const override {
    CheckRecordsTogether(files(), options, group);
  }

  std::vector<IntegrityCheck> Checks(bool quick) const override {
    std::vector<IntegrityCheck> checks;
    for (const auto& entry : parts_->tensors) {
      const Parts::Tensor& tensor = entry.second;
      if (tensor.chunks.lazy_count() == 0) continue;
      const auto add = [&](const Box& box, size_t file, const ChunkList::Locator& locate) {
        const auto run = [this, locate, quick](const ReadOptions& options) {
          const StoredArray array = locate();
          if (!quick) files().Finish(array.record, options);
        };
        const int64_t bytes = ByteCount(tensor.info.dtype, ElementCount(box.shape));
        checks.push_back({files().PathOf(file), run, tensor.info.name, quick ? 0 : bytes});
      };
      tensor.chunks.ForEach(tensor.info, WholeBox(tensor.info.shape), add);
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
      // A whole file without a checksum is a side file, which is no part of the format.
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
  // The records that existed at opening. Those of lazy chunks are added to the FileSet later.
  std::vector<std::shared_ptr<Record>> first_records_;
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
    return PlacesIn(tensor, WholeBox(tensors()[tensor].shape));
  }

  std::vector<PiecePlace> PlacesIn(size_t tensor, const Box& within) const override {
    std::vector<PiecePlace> places;
    const Parts::Tensor& stored = *tensors_[tensor];
    stored.chunks.ForEach(stored.info, within, [&](const Box& box, size_t file, const auto&) {
      places.push_back({box, file});
    });
    return places;
  }

  bool IsTransposed(size_t tensor) const override {
    return tensors_[tensor]->chunks.IsTransposed(tensors_[tensor]->info);
  }

 private:
  void DoRead(std::span<const TensorRead> reads, const ReadOptions& options) const override {
    std::vector<ArrayRead> array_reads;
    for (const TensorRead& read : reads) {
      const Parts::Tensor& tensor = *tensors_[read.tensor];
      const Piece& wanted = read.piece;
      tensor.chunks.ForEach(
          tensor.info, wanted.box, [&](const Box& box, size_t, const auto& locate) {
            Box common = Intersect(box, wanted.box).value();
            void* data = SubPiece(wanted, tensor.info.dtype, common).data;
            for (size_t d = 0; d < common.offset.size(); ++d) common.offset[d] -= box.offset[d];
            array_reads.push_back({Slice(locate(), common), data, wanted.strides});
          });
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

SourcePtr MakeAssembledSource(std::shared_ptr<const Parts> parts,
                              std::shared_ptr<std::weak_ptr<const Source>> shown) {
  constexpr int64_t kBytesPerLocatedPiece = 640;
  Contents contents = parts->contents;
  contents.files = parts->files->List();
  contents.require_unchanged = parts->files->ChangeCheck();
  for (const auto& [name, tensor] : parts->tensors) {
    contents.tensors.push_back(tensor.info);
    contents.index_memory_bytes +=
        kBytesPerLocatedPiece * static_cast<int64_t>(tensor.chunks.lazy_count());
  }
  for (const auto& [name, object] : parts->objects) contents.objects.push_back(object.info);
  contents.integrity = std::make_shared<StoredIntegrity>(parts, std::move(shown));
  return std::make_shared<AssembledSource>(std::move(contents), std::move(parts));
}

}  // namespace shardkeep
