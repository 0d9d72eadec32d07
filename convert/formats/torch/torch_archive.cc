#include "convert/formats/torch/torch_archive.h"

#include <map>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/containers/pickle/pickle_writer.h"
#include "convert/containers/pickle/python.h"
#include "convert/containers/stored/elements.h"
#include "convert/containers/torch/rebuild.h"
#include "convert/side_files/names.h"

namespace shardkeep {
namespace {

// Lays out an archive of `pickle` and `items`. It has no entry ".format_version", so PyTorch looks
// each storage up and assumes nothing about the layout.
ZipPlan Archive(const Source& source, std::string pickle, std::vector<ZipItem> items) {
  items.insert(items.begin(),
               {{"data.pkl", std::move(pickle)}, {"byteorder", "little"}, {"version", "3\n"}});
  for (ZipItem& item : items) item.name.insert(0, "archive/");
  return {source, std::move(items)};
}

// Returns the dtype and shape in the `content` of an inline tensor, or nothing if it is malformed.
// An object from a native checkpoint can have any tag, so the tag alone proves nothing.
std::optional<TensorInfo> DescribeInline(const Value& content) {
  const std::optional<DType> dtype = ParseDType(StringOf(FindField(content, "dtype")).value_or(""));
  const std::optional<Dims> shape = DimsOf(FindField(content, "shape"));
  const Value* data = FindField(content, "data");
  if (!dtype || !shape || !IsPlausibleShape(*shape) || data == nullptr ||
      data->kind() != Value::Kind::kBytes ||
      ElementCount(*shape) * BitsPerElement(*dtype) != 8 * std::ssize(data->AsBytes())) {
    return std::nullopt;
  }
  return TensorInfo{"", *dtype, *shape};
}

}  // namespace

ZipPlan PlanTorchArchive(const Source& source, const Value& root,
                         const std::set<std::string>& trusted, std::vector<ZipItem> extras) {
  std::vector<ZipItem> storages;
  std::map<size_t, std::string> keys;
  const auto rebuild = [&](const Value& tensor) {
    const std::string fresh = std::to_string(storages.size());
    if (const std::optional<size_t> number = ReferenceOf(&tensor);
        number && *number < source.tensors().size()) {
      const TensorInfo& info = source.tensors()[*number];
      const size_t stored = info.alias_of ? source.TensorIndex(*info.alias_of) : *number;
      const auto [key, is_new] = keys.emplace(stored, fresh);
      if (is_new) storages.push_back({"data/" + fresh, "", stored, WholeBox(info.shape)});
      return RebuildCall(info, key->second);
    }
    const std::optional<TensorInfo> info = DescribeInline(tensor.content());
    if (!info) return Value();
    storages.push_back({"data/" + fresh, tensor.content().at("data").AsBytes()});
    return RebuildCall(*info, fresh);
  };
  std::string pickle = WritePickle(root, {trusted, rebuild});
  std::ranges::move(storages, std::back_inserter(extras));
  return Archive(source, std::move(pickle), std::move(extras));
}

ZipPlan PlanTensorArchive(const Source& source, size_t tensor, const Box& box) {
  const TensorInfo& info = source.tensors()[tensor];
  const auto rebuild = [&](const Value&) {
    return RebuildCall({info.name, info.dtype, box.shape}, "0");
  };
  return Archive(source, WritePickle(Reference(tensor), {.tensor = rebuild}),
                 {{"data/0", "", tensor, box}});
}

Nesting NestPickled(const Source& source) {
  std::vector<std::string> names;
  for (const ObjectInfo& object : source.objects()) {
    if (source.FindTensor(object.name)) {
      Fail(ErrorKind::kInvalidArgument, {{"To leave both out", {Set(Option::kExclude)}}},
           "{}: a tensor and an object are both named {}, and a dict has room for one.",
           source.path(), Quoted(object.name));
    }
    if (!IsSideFile(object)) names.push_back(object.name);
  }
  for (const TensorInfo& tensor : source.tensors()) names.push_back(tensor.name);
  return NestNames(source, names);
}

Value ReadForPickle(const Source& source, const std::string& name) {
  constexpr int64_t kMaxObjectBytes = kGiB;
  const int64_t size = source.objects()[source.ObjectIndex(name)].size_bytes;
  if (size <= kMaxObjectBytes) return source.ReadObject(name);
  Fail(ErrorKind::kUnsupported, {{"To leave it out", {Set(Option::kExclude)}}},
       "{}: object {} has {}, and a pickle that PyTorch loads has room for {}.", source.path(),
       Quoted(name), FormatBytes(size), FormatBytes(kMaxObjectBytes));
}

void NoteStandIns(const std::vector<std::string>& names, const Context& context) {
  if (names.empty()) return;
  context.Note(
      "the classes in these objects would run in whoever loads them, so they are written as plain "
      "dicts: " +
      QuotedList(names));
}

}  // namespace shardkeep
