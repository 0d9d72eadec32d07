#include "convert/containers/torch/torch_file.h"

#include <algorithm>
#include <set>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/io/file_util.h"
#include "convert/containers/pickle/unpickle.h"
#include "convert/containers/signatures.h"
#include "convert/containers/stored/record.h"
#include "convert/containers/torch/rebuild.h"
#include "convert/containers/zip/zip_format.h"
#include "convert/containers/zip/zip_reader.h"

namespace shardkeep {
namespace {

// A legacy file starts with this pickled number, after the protocol's number and, from protocol 4
// on, a frame's length.
constexpr std::string_view kLegacyMagic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
// Protocols 0 and 1 spell the magic number of a legacy file as this text.
constexpr std::string_view kLegacyTextMagic = "L119547037146038801333356L";

bool IsLegacy(std::string_view start) {
  if (start.starts_with(kLegacyTextMagic)) return true;
  return start.starts_with('\x80') && start.substr(0, 24).find(kLegacyMagic) != start.npos;
}

// Builds a TorchFile in two steps: it reads the saved object, and then attaches the storages to its
// tensors.
class Unpacker {
 public:
  explicit Unpacker(std::string path) { file_.path = std::move(path); }

  void ReadObject(const Pickle& pickle) {
    file_.root = ToValue(pickle, pickle.root(), [&](PyNode node) -> std::optional<Value> {
      std::optional<RebuiltTensor> tensor = ParseTensor(node, file_.path);
      if (!tensor) return std::nullopt;
      tensors_.push_back(std::move(*tensor));
      return Reference(tensors_.size() - 1);
    });
    file_.module_versions = FindModuleVersions(pickle.root());
  }

  TorchFile Finish(std::map<std::string, std::shared_ptr<Record>> storages, bool big_endian) && {
    for (RebuiltTensor& rebuilt : tensors_) {
      if (const std::optional<StorageId>& id = rebuilt.storage) {
        const auto found = storages.find(id->key);
        if (found == storages.end() || found->second->size_bytes < id->count * id->element_bytes) {
          Fail(ErrorKind::kCorrupt, "{}: the storage {} is {}. Copy the file again.", file_.path,
               Quoted(id->key),
               found == storages.end() ? "missing" : "shorter than its tensors need");
        }
        AttachStorage(rebuilt, found->second, big_endian);
      }
      file_.tensors.push_back(std::move(rebuilt.tensor));
    }
    return std::move(file_);
  }

 private:
  TorchFile file_;
  std::vector<RebuiltTensor> tensors_;
};

// Returns the folder of the archive in which torch.save has put everything, with its slash.
std::string FindFolder(const ZipReader& zip, const std::string& path) {
  std::vector<std::string> names;
  std::optional<std::string> folder;
  for (const ZipReader::Entry& entry : zip.entries()) {
    const size_t slash = entry.name.find('/') + 1;
    const std::string_view inner = std::string_view(entry.name).substr(slash);
    if (inner == "constants.pkl") {
      Fail(ErrorKind::kUnsupported,
           "{}: this is a TorchScript program, not a checkpoint. Save its state_dict() with "
           "torch.save.",
           path);
    }
    if (inner == "data.pkl" && !folder) folder = entry.name.substr(0, slash);
    names.push_back(entry.name);
  }
  if (folder) return *folder;
  Fail(ErrorKind::kUnsupported,
       "{}: this is a zip archive, but not one that torch.save wrote: it holds {}. If a checkpoint "
       "is among them, unpack it.",
       path, names.empty() ? "nothing" : QuotedList(names));
}

TorchFile ReadZip(FileSet& files, size_t file, Range range) {
  const std::string path = files.PathOf(file);
  ZipReader zip(files, file, range);
  const std::string folder = FindFolder(zip, path);
  Unpacker unpacker(path);
  std::map<std::string, std::shared_ptr<Record>> storages;
  std::map<std::string, std::shared_ptr<Record>> extras;
  bool big_endian = false;
  std::set<std::string_view> seen;
  for (const ZipReader::Entry& entry : zip.entries()) {
    if (!seen.insert(entry.name).second) {
      Fail(ErrorKind::kCorrupt, "{}: the entry {} stands twice. Copy the file again.", path,
           Quoted(entry.name));
    }
    if (!entry.name.starts_with(folder) || entry.name.ends_with('/')) {
      // This checks the entry's header, so that a damaged name cannot hide an entry.
      zip.Locate(entry);
      continue;
    }
    const std::string name = entry.name.substr(folder.size());
    if (name == "data.pkl") {
      unpacker.ReadObject(Pickle(zip.Read(entry, kMaxPickleBytes), path));
    } else if (name.starts_with("data/")) {
      storages[name.substr(5)] = files.AddRecord(zip.Locate(entry), name);
    } else if (name == "byteorder" || name == "version" || name.starts_with('.')) {
      big_endian |= zip.Read(entry, kMiB) == "big" && name == "byteorder";
    } else {
      extras[name] = files.AddRecord(zip.Locate(entry), name);
    }
  }
  if (zip.has_checksums()) files.NoteCheckedIndex();
  TorchFile result = std::move(unpacker).Finish(std::move(storages), big_endian);
  result.extras = std::move(extras);
  return result;
}

// Returns the bytes per element of each storage, by its key. A legacy file gives a storage's length
// in elements, and only the persistent ids say how large those are.
std::map<std::string, int64_t> ElementSizes(const Pickle& pickle) {
  std::map<std::string, int64_t> sizes;
  for (uint32_t id = 0; id < pickle.node_count(); ++id) {
    if (const auto storage = ParseStorageId({pickle, id}, pickle.origin()))
      sizes.emplace(storage->key, storage->element_bytes);
  }
  return sizes;
}

TorchFile ReadLegacy(FileSet& files, size_t number, Range range) {
  const std::shared_ptr<const ReadableFile> file = files.Open(number);
  const std::string path = files.PathOf(number);
  const auto next = [&] {
    Pickle pickle(*file, range);
    range.begin += pickle.size_bytes();
    return pickle;
  };
  // The first three pickles hold the magic number, the version and facts about the machine. None is
  // needed, since storages are little-endian whichever machine saved them.
  for (int skipped = 0; skipped < 3; ++skipped) next();
  const Pickle object = next();
  const Pickle keys = next();
  Unpacker unpacker(path);
  unpacker.ReadObject(object);
  std::map<std::string, int64_t> element_bytes = ElementSizes(object);
  std::map<std::string, std::shared_ptr<Record>> storages;
  for (size_t i = 0; i < keys.root().size(); ++i) {
    const std::string key(keys.root()[i].text());
    const bool is_named = element_bytes.contains(key);
    const int64_t size = element_bytes[key];
    const auto count = LoadScalar<int64_t>(ReadRange(*file, {range.begin, range.begin + 8}).data());
    range.begin += 8;
    if (size == 0 && is_named) {
      Fail(ErrorKind::kUnsupported,
           "{}: the storage {} has a type whose size Shardkeep does not know. Load the file with "
           "PyTorch and save it again.",
           path, Quoted(key));
    }
    if (size == 0 || count < 0 || range.size() < 0 || count > range.size() / size) {
      Fail(ErrorKind::kCorrupt,
           "{}: the file is cut off or damaged in the storage {}. Copy it again.", path,
           Quoted(key));
    }
    storages[key] = files.AddRecord({number, {range.begin, range.begin + count * size}}, key);
    range.begin += count * size;
  }
  return std::move(unpacker).Finish(std::move(storages), false);
}

bool IsWholePickle(const ReadableFile& file) {
  try {
    return Pickle(file, {0, file.info().size_bytes}).size_bytes() == file.info().size_bytes;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kCorrupt && error.kind() != ErrorKind::kUnsupported) throw;
    return false;
  }
}

}  // namespace

const StoredArray* TorchFile::ArrayOf(const Value* value) const {
  const std::optional<size_t> number = ReferenceOf(value);
  if (!number) return nullptr;
  const Tensor& tensor = tensors.at(*number);
  if (tensor.problem.empty()) return &tensor.array;
  Fail(ErrorKind::kUnsupported, "{}: a tensor that is needed cannot be read: {}.", path,
       tensor.problem);
}

bool LooksLikeTorchFile(std::string_view start) {
  return start.starts_with(kZipLocalHeader) || IsLegacy(start);
}

TorchFile ReadTorchFile(FileSet& files, size_t file, std::optional<Range> range) {
  const int64_t size = files.SizeOf(file);
  const Range bytes = range.value_or(Range{0, size});
  if (bytes.begin < 0 || bytes.end < bytes.begin || bytes.end > size) {
    Fail(ErrorKind::kCorrupt,
         "{}: the file is cut off: it has {} bytes, and needs {}. Copy it again.",
         files.PathOf(file), size, bytes.end);
  }
  const std::string start = ReadRange(*files.Open(file), Intersect(bytes, {0, bytes.begin + 256}));
  if (start.starts_with(kZipLocalHeader)) return ReadZip(files, file, bytes);
  if (IsLegacy(start)) return ReadLegacy(files, file, bytes);
  if (range) {
    Fail(ErrorKind::kCorrupt,
         "{}: what torch.save wrote should start at byte {}, but does not. The file is damaged, or "
         "from another save; copy it again.",
         files.PathOf(file), bytes.begin);
  }
  if (IsWholePickle(*files.Open(file))) {
    Fail(ErrorKind::kUnsupported,
         "{}: this is a plain pickle, not a file that torch.save wrote. Save it again with "
         "torch.save.",
         files.PathOf(file));
  }
  Fail(ErrorKind::kCorrupt, "{}: {}", files.PathOf(file),
       DescribeFailedDownload(start).value_or(
           "this is not a file that torch.save wrote, or its start is damaged. Copy it again."));
}

Value WithTensorsInline(const Value& value, const TorchFile& file, const FileSet& files) {
  return WithReferencesReplaced(value, [&](const Value& reference) {
    const StoredArray& array = *file.ArrayOf(&reference);
    return InlineArray(kTensorTag, array.dtype, array.shape, files.ReadBytes(array));
  });
}

}  // namespace shardkeep
