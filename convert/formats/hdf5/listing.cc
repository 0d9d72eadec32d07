#include "convert/formats/hdf5/listing.h"

#include <algorithm>
#include <charconv>
#include <utility>
#include <vector>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/model/limits.h"
#include "ckpt/native/format/hdf5_dataset.h"
#include "convert/containers/stored/elements.h"
#include "convert/formats/hdf5/bookkeeping.h"

namespace shardkeep {
namespace {

// Returns the tensor name for which DatasetName gives `link`, or nothing if there is none.
std::optional<std::string> TensorName(std::string_view link) {
  std::string name;
  for (size_t i = 0; i < link.size() && link != "%"; ++i) {
    auto byte = static_cast<uint8_t>(link[i]);
    if (byte == '%' && i + 2 < link.size()) {
      std::from_chars(link.data() + i + 1, link.data() + i + 3, byte, 16);
      i += 2;
    }
    name += static_cast<char>(byte);
  }
  return DatasetName(name) == link ? std::optional(name) : std::nullopt;
}

class Lister {
 public:
  Lister(Hdf5Survey& survey, const std::string& path, const Context& context)
      : survey_(survey), path_(path), context_(context) {}

  Hdf5Listing Run() && {
    if (is_ours()) bookkeeping_ = DecodeBookkeeping(survey_.bookkeeping, path_);
    listing_.contents.metadata = bookkeeping_.metadata;
    for (const auto& dataset : survey_.datasets) ++uses_[Dotted(dataset.path)];
    for (const auto& object : survey_.objects) {
      if (object.attribute.empty()) ++uses_[Dotted(object.path)];
    }
    AddTensors();
    AddOwnObjects();
    for (Hdf5Survey::Object& object : survey_.objects) AddObject(object);
    for (const auto& [path, reason] : survey_.omissions) LeaveOut(path, reason);
    for (const auto& [text, names] : notes_)
      context_.Note(fmt::format("{}: {}: {}", path_, Printable(text), QuotedList(names)));
    return std::move(listing_);
  }

 private:
  bool is_ours() const { return !survey_.bookkeeping.empty(); }

  void LeaveOut(const std::string& path, const std::string& reason) {
    notes_["left out, since " + reason].push_back(path);
    listing_.contents.left_out.push_back(Valid(Dotted(path)));
  }

  std::string Dotted(std::string path) const {
    if (const auto own = is_ours() ? TensorName(path) : std::nullopt) return *own;
    std::ranges::replace(path, '/', '.');
    return path;
  }

  std::string Valid(const std::string& name) const {
    std::string valid = IsUtf8(name) ? name : Printable(name);
    if (valid.size() <= kMaxNameBytes) return valid;
    Fail(ErrorKind::kUnsupported, "{}: the name that starts {} has over {} bytes. Shorten it.",
         path_, Quoted(valid.substr(0, 60)), kMaxNameBytes);
  }

  // Returns the name for the dataset at `path`, with dots for slashes. If two paths would get one
  // name, as "a/b" and "a.b" would, the slashes stay.
  std::string DatasetNameAt(const std::string& path) {
    const std::string dotted = Dotted(path);
    if (uses_.at(dotted) == 1 || path.find('/') == std::string::npos) return Valid(dotted);
    notes_["these keep their slashes, since dots would make two names one"].push_back(path);
    return Valid(path);
  }

  // Returns the dtype and shape of `array`. In a file that Shardkeep wrote, a dataset of bytes can
  // hold floats of 8 bits or fewer.
  TensorInfo TypeOf(const Hdf5Array& array) {
    const std::optional<DType> dtype = ParseDType(array.own_dtype);
    if (!dtype || !IsFloat(*dtype) || BitsPerElement(*dtype) > 8)
      return {.dtype = array.dtype, .shape = array.shape};
    if (ElementsPerPack(*dtype) == 1) return {.dtype = *dtype, .shape = array.shape};
    // Chunks count bytes, and could not be matched with elements that are smaller than a byte.
    if (array.layout == Hdf5Array::DataLayout::kChunked && ElementCount(array.shape) > 0) {
      notes_["these were rewritten in chunks, so their packed floats are given as bytes"].push_back(
          array.path);
      return {.dtype = array.dtype, .shape = array.shape};
    }
    TensorInfo packed{.dtype = *dtype, .shape = array.own_shape};
    if (IsPlausibleShape(packed.shape) &&
        ElementCount(packed.shape) * BitsPerElement(*dtype) == 8 * ElementCount(array.shape)) {
      return packed;
    }
    Fail(ErrorKind::kCorrupt, "{}: dataset {} has {} bytes, but claims to be {}. Copy it again.",
         path_, Quoted(array.path), ElementCount(array.shape), FormatType(packed));
  }

  void AddTensors() {
    std::vector<TensorInfo>& tensors = listing_.contents.tensors;
    std::vector<bool> named(survey_.arrays.size());
    for (const auto& [path, number] : survey_.datasets) {
      Hdf5Array& array = survey_.arrays[number];
      TensorInfo& tensor = tensors.emplace_back(TypeOf(array));
      tensor.name = DatasetNameAt(path);
      if (const auto own = bookkeeping_.attributes.find(tensor.name);
          own != bookkeeping_.attributes.end())
        tensor.attributes = own->second;
      listing_.arrays[tensor.name] = number;
      const bool is_first = !named[number];
      named[number] = true;
      if (is_first || (is_ours() && tensor.name == array.own_name)) array.tensor = tensor.name;
      if (is_first && array.layout == Hdf5Array::DataLayout::kChunked &&
          std::ssize(array.chunks) < ElementCount(array.Grid())) {
        notes_["these were not written in full, and the rest reads as their fill value"].push_back(
            tensor.name);
      }
    }
    for (size_t i = 0; i < tensors.size(); ++i) {
      const std::string& original = survey_.arrays[survey_.datasets[i].array].tensor;
      if (original != tensors[i].name) tensors[i].alias_of = original;
    }
  }

  void AddOwnObjects() {
    int64_t size = 0;
    for (const ObjectInfo& object : bookkeeping_.objects) size += object.size_bytes;
    int64_t next = 0;
    for (const ObjectInfo& object : bookkeeping_.objects) {
      if (size != survey_.object_bytes.size()) {
        LeaveOut(object.name, "a tool that rewrote the file dropped it");
        continue;
      }
      ++uses_[object.name];
      listing_.contents.objects.push_back(object);
      listing_.objects[object.name].offset = next;
      next += object.size_bytes;
    }
  }

  // Returns the dotted name for an attribute, or "path@attribute" if something else has that name.
  std::string AttributeName(const std::string& path, const std::string& attribute) {
    const std::string dotted = path.empty() ? attribute : Dotted(path) + '.' + attribute;
    return Valid(++uses_[dotted] == 1 ? dotted : path + '@' + attribute);
  }

  void AddObject(Hdf5Survey::Object& object) {
    const std::string name = object.attribute.empty()
                                 ? DatasetNameAt(object.path)
                                 : AttributeName(object.path, object.attribute);
    if (listing_.objects.contains(name)) {
      LeaveOut(name, "another object has its name");
      return;
    }
    listing_.contents.objects.push_back({name, object.is_bytes, std::ssize(object.stored)});
    listing_.objects[name].stored = std::move(object.stored);
  }

  Hdf5Survey& survey_;
  const std::string& path_;
  const Context& context_;
  Bookkeeping bookkeeping_;
  Hdf5Listing listing_;
  // How many datasets and objects would get each dotted name.
  std::map<std::string, int64_t> uses_;
  std::map<std::string, std::vector<std::string>> notes_;
};

}  // namespace

Hdf5Listing ListHdf5(Hdf5Survey& survey, const std::string& path, const Context& context) {
  return Lister(survey, path, context).Run();
}

}  // namespace shardkeep
