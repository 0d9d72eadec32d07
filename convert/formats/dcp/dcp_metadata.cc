#include "convert/formats/dcp/dcp_metadata.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/io/file_util.h"
#include "ckpt/model/limits.h"
#include "convert/containers/pickle/python.h"
#include "convert/containers/pickle/unpickle.h"
#include "convert/containers/signatures.h"
#include "convert/containers/torch/rebuild.h"

namespace shardkeep {
namespace {

using enum PyNode::Kind;

PyNode EntriesOf(PyNode dict) { return dict.IsObject() ? dict.added_entries() : dict; }

// Reads DCP's Metadata object. It looks for fields by name, since PyTorch's classes have moved and
// grown from version to version.
class MetadataReader {
 public:
  MetadataReader(FileSet& files, const Pickle& pickle)
      : files_(files), pickle_(pickle), allowance_(pickle.size_bytes()) {}

  DcpMetadata Read() {
    const PyNode root = pickle_.root();
    const PyNode entries = EntriesOf(root.Field("state_dict_metadata"));
    if (!entries.Is(kDict)) Refuse("it lists no tensors");
    CheckVersion(root.Field("version").text());
    IndexStorage(EntriesOf(root.Field("storage_data")));
    DcpMetadata metadata{.mcore_data = ToValue(pickle_, root.Field("mcore_data")),
                         .nesting = std::string(root.Field(kDcpNestingField).text()),
                         .carried = std::string(root.Field(kDcpCarriedField).text())};
    for (size_t i = 0; i < entries.size(); i += 2)
      metadata.entries.push_back(ReadEntry(Key(entries[i]), entries[i + 1]));
    const Value paths = ToValue(pickle_, root.Field("planner_data"));
    for (const auto& [key, path] :
         paths.kind() == Value::Kind::kDict ? paths.entries() : Value::Entries()) {
      if (IsSequence(path)) metadata.paths.push_back(path.items());
    }
    return metadata;
  }

 private:
  [[noreturn]] void Refuse(std::string_view problem) const {
    Fail(ErrorKind::kCorrupt,
         "{}: the metadata is damaged: {}. Copy the file again, or use an earlier checkpoint.",
         pickle_.origin(), problem);
  }

  void CheckVersion(std::string_view version) const {
    if (version.empty() || version.starts_with("1.")) return;
    Fail(ErrorKind::kUnsupported,
         "{}: the checkpoint has version {}, and the newest that is supported is 1. Upgrade "
         "Shardkeep.",
         pickle_.origin(), Quoted(version));
  }

  std::string_view Key(PyNode node) const {
    if (!node.Is(kString) || node.text().size() > kMaxNameBytes) Refuse("a key is no name");
    return node.text();
  }

  Dims Extents(PyNode node, std::string_view key) const {
    std::optional<Dims> dims = ExtentsOf(node);
    if (!dims)
      Refuse(fmt::format("{} has an offset or a size that is no list of counts", Quoted(key)));
    return std::move(*dims);
  }

  void IndexStorage(PyNode storage) {
    std::set<std::string_view> paths;
    for (size_t i = 0; i < storage.size(); i += 2) {
      const std::string_view key = Key(storage[i].Field("fqn"));
      const PyNode offset = storage[i].Field("offset");
      stored_[key].insert_or_assign(offset.Is(kNone) ? Dims() : Extents(offset, key),
                                    storage[i + 1]);
      const PyNode path = storage[i + 1].Field("relative_path");
      if (path.Is(kString) && path.text().size() <= kMaxNameBytes) paths.insert(path.text());
    }
    files_.LookUp(std::vector<std::string>(paths.begin(), paths.end()));
  }

  DcpMetadata::Item Locate(std::string_view key, const Dims& offset) {
    // Each chunk takes many bytes of the pickle, so there are more chunks than bytes only if the
    // pickle names one list over and over.
    if (--allowance_ < 0) Refuse("it repeats its chunks");
    const std::map<Dims, PyNode>& known = stored_[key];
    const auto found = known.find(offset);
    if (found == known.end())
      Refuse(fmt::format("no file is named for {} at {}", Quoted(key), FormatShape(offset)));
    const PyNode info = found->second;
    if (const PyNode transforms = info.Field("transform_descriptors"); transforms.size() > 0) {
      Fail(ErrorKind::kUnsupported,
           "{}: {} was written through the extension {}, which Shardkeep cannot undo. Save the "
           "checkpoint again without it.",
           pickle_.origin(), Quoted(key), Quoted(transforms[0].text()));
    }
    const int64_t begin = info.Field("offset").integer();
    const int64_t length = info.Field("length").integer();
    if (begin < 0 || begin > kMaxElements || length <= 0 || length > kMaxElements)
      Refuse(Quoted(key) + " has no valid place");
    const size_t file = files_.Add(std::string(Key(info.Field("relative_path"))));
    if (const int64_t size = files_.SizeOf(file); begin + length > size) {
      Fail(ErrorKind::kCorrupt, "{}: {}", files_.PathOf(file),
           DescribeFailedDownload(ReadStart(*files_.Open(file)))
               .value_or(fmt::format(
                   "the file is cut off: it has {} bytes, but {} ends at byte {}. Copy it again.",
                   size, Quoted(key), begin + length)));
    }
    return {{}, file, {begin, begin + length}};
  }

  DcpMetadata::Entry ReadEntry(std::string_view key, PyNode node) {
    DcpMetadata::Entry entry{std::string(key),
                             !node.type_name().ends_with(".BytesStorageMetadata")};
    if (!entry.is_tensor) {
      entry.items.push_back(Locate(key, {}));
      return entry;
    }
    const PyNode properties = node.Field("properties");
    const PyNode dtype =
        properties.state().IsSequence() ? properties.state()[0] : properties.Field("dtype");
    if (!dtype.Is(kGlobal) || !dtype.text().starts_with("torch."))
      Refuse(Quoted(key) + " has no dtype");
    entry.dtype = ParseTorchDType(dtype.text());
    if (!entry.dtype) return entry;
    entry.shape = FromTorchDims(*entry.dtype, Extents(node.Field("size"), key));
    const PyNode chunks = node.Field("chunks");
    for (size_t i = 0; i < chunks.size(); ++i) {
      const Dims offset = Extents(chunks[i].Field("offsets"), key);
      Dims shape = FromTorchDims(*entry.dtype, Extents(chunks[i].Field("sizes"), key));
      if (std::ranges::count(shape, 0) > 0) continue;
      entry.items.emplace_back(Locate(key, offset)).box = {FromTorchDims(*entry.dtype, offset),
                                                           std::move(shape)};
    }
    return entry;
  }

  FileSet& files_;
  const Pickle& pickle_;
  int64_t allowance_;
  std::map<std::string_view, std::map<Dims, PyNode>> stored_;
};

}  // namespace

DcpMetadata ReadDcpMetadata(FileSet& files, const std::string& name) {
  const size_t number = files.Add(name);
  const std::shared_ptr<const ReadableFile> file = files.Open(number);
  if (const auto failed_download = DescribeFailedDownload(ReadStart(*file)))
    Fail(ErrorKind::kCorrupt, "{}: {}", files.PathOf(number), *failed_download);
  const Pickle pickle(*file, {0, file->info().size_bytes});
  return MetadataReader(files, pickle).Read();
}

}  // namespace shardkeep
