#include "convert/safetensors/safetensors_source.h"

#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/io/path.h"
#include "ckpt/io/transfer_reader.h"
#include "convert/safetensors/header.h"

namespace shardkeep {
namespace {

struct Place {
  size_t file = 0;
  Extent extent;
};

// Where everything is, found by reading each header once.
struct Survey {
  Contents contents;
  std::vector<std::pair<std::string, FileInfo>> files;
  std::map<std::string, Place> tensors;
  std::map<std::string, Place> objects;

  std::unique_ptr<ReadableFile> AddFile(FileSystem& fs, const std::string& directory,
                                        const std::string& name) {
    std::unique_ptr<ReadableFile> file = fs.OpenForRead(JoinPath(directory, name));
    files.emplace_back(file->path(), file->info());
    contents.files.push_back({name, file->info().size_bytes});
    return file;
  }

  void AddWeights(SafetensorsHeader header) {
    const size_t file = files.size() - 1;
    contents.metadata.merge(header.metadata);
    for (auto& [tensor, bytes] : header.entries) {
      const auto [known, is_new] =
          tensors.emplace(tensor.name, Place{file, {bytes.begin, bytes.size()}});
      if (!is_new) {
        Fail(ErrorKind::kCorrupt,
             "{}: tensor {} is in {} too. The files may be from different versions of the model; "
             "download them again.",
             Printable(files[file].first), Quoted(tensor.name),
             Printable(files[known->second.file].first));
      }
      contents.tensors.push_back(std::move(tensor));
    }
  }
};

class SafetensorsSource final : public Source {
 public:
  SafetensorsSource(FileSystem& fs, Survey survey)
      : Source(std::move(survey.contents)),
        fs_(fs),
        files_(std::move(survey.files)),
        reader_([this](size_t file) { return Reopen(file); }) {
    for (const TensorInfo& tensor : tensors())
      tensor_places_.push_back(survey.tensors.at(tensor.name));
    for (const ObjectInfo& object : objects())
      object_places_.push_back(survey.objects.at(object.name));
  }

  std::vector<PiecePlace> PlacesOf(size_t tensor) const override {
    if (tensors()[tensor].size_bytes() == 0) return {};
    return {{WholeBox(tensors()[tensor].shape), tensor_places_[tensor].file}};
  }

 private:
  // With no checksums, only this tells that the header that was read is still the file's.
  std::unique_ptr<ReadableFile> Reopen(size_t number) const {
    const auto& [path, info] = files_[number];
    std::unique_ptr<ReadableFile> file;
    try {
      file = fs_.OpenForRead(path);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kNotFound) throw;
    }
    if (!file || !file->info().IsSameVersion(info) || file->info().size_bytes != info.size_bytes) {
      Fail(ErrorKind::kReplaced, "{}: the file was replaced while it was being read. Try again.",
           Printable(path));
    }
    return file;
  }

  void DoRead(std::span<const TensorRead> reads, const ReadOptions& options) const override {
    std::vector<Transfer> transfers;
    transfers.reserve(reads.size());
    for (const auto& [number, piece] : reads) {
      const TensorInfo& tensor = tensors()[number];
      const Place& place = tensor_places_[number];
      transfers.push_back(
          MakeTransfer(tensor, piece, WholeBox(tensor.shape), place.file, place.extent));
    }
    reader_.Run(transfers, options);
  }

  void DoReadObject(size_t object, int64_t offset, MutableByteSpan out) const override {
    const Place& place = object_places_[object];
    const Transfer transfer =
        MakeTransfer(objects()[object].name, offset, out, place.file, place.extent);
    reader_.Run({&transfer, 1}, {});
  }

  FileSystem& fs_;
  std::vector<std::pair<std::string, FileInfo>> files_;
  std::vector<Place> tensor_places_;
  std::vector<Place> object_places_;
  mutable TransferReader reader_;
};

}  // namespace

SourcePtr OpenSafetensorsSet(FileSystem& fs, const SafetensorsSet& set) {
  Survey survey{{.format = set.format, .path = set.path, .object_support = set.object_support}};
  for (const std::string& name : set.weights) {
    survey.AddWeights(ReadSafetensorsHeader(*survey.AddFile(fs, set.directory, name)));
  }
  for (const std::string& name : set.companions) {
    const int64_t size = survey.AddFile(fs, set.directory, name)->info().size_bytes;
    const ObjectInfo& object = survey.contents.objects.emplace_back(
        ObjectInfo{std::string(kFilePrefix) + name, true, size});
    survey.objects[object.name] = {survey.files.size() - 1, {0, size}};
  }
  std::vector<StoredFile>& files = survey.contents.files;
  files.insert(files.end(), set.others.begin(), set.others.end());
  return std::make_shared<SafetensorsSource>(fs, std::move(survey));
}

SourcePtr OpenSafetensors(FileSystem& fs, const std::string& path) {
  const bool is_bare = path.find('/') == std::string::npos;
  return OpenSafetensorsSet(
      fs, {"safetensors", path, is_bare ? "" : ParentPath(path), {BaseName(path)}});
}

}  // namespace shardkeep
