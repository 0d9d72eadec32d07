#include "convert/formats/hdf5/bookkeeping.h"

#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/digest/crc64.h"
#include "ckpt/model/limits.h"
#include "ckpt/model/value_codec.h"

namespace shardkeep {
namespace {

constexpr int64_t kVersion = 1;

// Keys and values are stored as bytes, since nothing requires attributes to be UTF-8.
Value ToValue(const Attributes& attributes) {
  Value::Entries entries;
  for (const auto& [key, text] : attributes)
    entries.emplace_back(Value::Bytes(key), Value::Bytes(text));
  return Value::Dict(std::move(entries));
}

Attributes ToAttributes(const Value& value) {
  Attributes attributes;
  for (const auto& [key, text] : value.entries()) attributes[key.AsBytes()] = text.AsBytes();
  return attributes;
}

Bookkeeping ToBookkeeping(const Value& value) {
  Bookkeeping bookkeeping{ToAttributes(value.at("metadata"))};
  for (const auto& [name, attributes] : value.at("attributes").entries())
    bookkeeping.attributes[name.AsString()] = ToAttributes(attributes);
  int64_t room = kMaxElements;
  for (const auto& [name, object] : value.at("objects").entries()) {
    const int64_t size = object.at("size_bytes").AsInt();
    if (size < 0 || size > room) Fail(ErrorKind::kCorrupt, "an object has {} bytes", size);
    room -= size;
    bookkeeping.objects.push_back({name.AsString(), object.at("is_bytes").AsBool(), size});
  }
  return bookkeeping;
}

}  // namespace

bool IsBookkeepingAttribute(std::string_view name, bool of_dataset) {
  if (!of_dataset) return name == kBookkeepingAttribute || name == kObjectsAttribute;
  return name == "name" || name == "dtype" || name == "global_shape" || name == "offset";
}

std::string EncodeBookkeeping(const Contents& contents) {
  Value::Entries attributes;
  for (const TensorInfo& tensor : contents.tensors) {
    if (!tensor.attributes.empty())
      attributes.emplace_back(tensor.name, ToValue(tensor.attributes));
  }
  Value::Entries objects;
  for (const ObjectInfo& object : contents.objects) {
    objects.emplace_back(object.name, Value::Dict({{"is_bytes", object.is_bytes},
                                                   {"size_bytes", object.size_bytes}}));
  }
  std::string bytes = EncodeValue(Value::Dict({{"version", kVersion},
                                               {"metadata", ToValue(contents.metadata)},
                                               {"attributes", Value::Dict(std::move(attributes))},
                                               {"objects", Value::Dict(std::move(objects))}}));
  AppendScalar(bytes, Crc64(AsBytes(bytes)));
  return bytes;
}

Bookkeeping DecodeBookkeeping(std::string_view bytes, const std::string& path) {
  try {
    if (bytes.size() < sizeof(uint64_t)) Fail(ErrorKind::kCorrupt, "it is too short");
    const std::string_view body = bytes.substr(0, bytes.size() - sizeof(uint64_t));
    if (Crc64(AsBytes(body)) != LoadScalar<uint64_t>(&bytes[body.size()]))
      Fail(ErrorKind::kCorrupt, "its checksum does not match");
    const Value value = DecodeValue(body);
    if (value.at("version").AsInt() == kVersion) return ToBookkeeping(value);
  } catch (const Error& error) {
    Fail(ErrorKind::kCorrupt, "{}: the attribute {} is damaged: {}. Copy the file again.", path,
         Quoted(kBookkeepingAttribute), AsClause(error.message()));
  }
  Fail(ErrorKind::kUnsupported, "{}: a newer Shardkeep wrote this file. Upgrade to read it.", path);
}

}  // namespace shardkeep
