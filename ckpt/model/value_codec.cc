#include "ckpt/model/value_codec.h"

#include "ckpt/base/archive.h"
#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/model/limits.h"

namespace shardkeep {
namespace {

using enum Value::Kind;

void Write(OutputArchive& archive, const Value& value, int depth) {
  if (depth > kMaxValueDepth) {
    Fail(ErrorKind::kInvalidArgument, "a value is nested more than {} deep.", kMaxValueDepth);
  }
  archive(static_cast<uint8_t>(value.kind()));
  switch (value.kind()) {
    case kNull:
      break;
    case kBool:
      archive(static_cast<uint8_t>(value.AsBool()));
      break;
    case kInt:
      archive(value.AsInt());
      break;
    case kFloat:
      archive(value.AsFloat());
      break;
    case kString:
      archive(value.AsString());
      break;
    case kBytes:
      archive(value.AsBytes());
      break;
    case kList:
    case kTuple:
      archive(uint64_t{value.items().size()});
      for (const Value& item : value.items()) Write(archive, item, depth + 1);
      break;
    case kDict:
      archive(uint64_t{value.entries().size()});
      for (const auto& [key, item] : value.entries()) {
        Write(archive, key, depth + 1);
        Write(archive, item, depth + 1);
      }
      break;
    case kTagged:
      archive(value.tag());
      Write(archive, value.content(), depth + 1);
      break;
  }
}

template <typename T>
T Next(InputArchive& archive) {
  T field{};
  archive(field);
  return field;
}

Value Read(InputArchive& archive, int depth) {
  if (depth > kMaxValueDepth) Fail(ErrorKind::kCorrupt, "a value is nested too deep");
  const auto kind = static_cast<Value::Kind>(Next<uint8_t>(archive));
  switch (kind) {
    case kNull:
      return {};
    case kBool:
      return Next<uint8_t>(archive) != 0;
    case kInt:
      return Next<int64_t>(archive);
    case kFloat:
      return Next<double>(archive);
    case kString: {
      auto text = Next<std::string>(archive);
      if (!IsUtf8(text)) Fail(ErrorKind::kCorrupt, "a string is not UTF-8");
      return text;
    }
    case kBytes:
      return Value::Bytes(Next<std::string>(archive));
    case kList:
    case kTuple: {
      Value::Items items;
      for (auto left = Next<uint64_t>(archive); left > 0; --left) {
        items.push_back(Read(archive, depth + 1));
      }
      return kind == kList ? Value::List(std::move(items)) : Value::Tuple(std::move(items));
    }
    case kDict: {
      Value::Entries entries;
      for (auto left = Next<uint64_t>(archive); left > 0; --left) {
        Value key = Read(archive, depth + 1);
        entries.emplace_back(std::move(key), Read(archive, depth + 1));
      }
      return Value::Dict(std::move(entries));
    }
    case kTagged: {
      auto tag = Next<std::string>(archive);
      return Value::Tagged(std::move(tag), Read(archive, depth + 1));
    }
  }
  Fail(ErrorKind::kCorrupt, "a value is of the unknown kind {}", static_cast<int>(kind));
}

struct Root {
  Value value;

  void save(OutputArchive& archive) const { Write(archive, value, 0); }
  void load(InputArchive& archive) { value = Read(archive, 0); }
};

}  // namespace

std::string EncodeValue(const Value& value) { return Encode(Root{value}); }

Value DecodeValue(std::string_view bytes) {
  Root root;
  Decode(bytes, root);
  return root.value;
}

}  // namespace shardkeep
