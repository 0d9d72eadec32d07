#include "convert/containers/pickle/pickle_writer.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>
#include <vector>

#include "ckpt/base/bytes.h"
#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/containers/pickle/code_points.h"
#include "convert/containers/pickle/opcodes.h"
#include "convert/containers/pickle/python.h"

namespace shardkeep {
namespace {

using enum Value::Kind;

// Returns the decimal integer `text` as little-endian bytes in two's complement. The result is
// empty unless `text` is an integer that the opcode LONG1 can hold.
std::string BytesOfDecimal(std::string_view text) {
  constexpr size_t kMaxDigits = 600;
  const bool is_negative = text.starts_with('-');
  text.remove_prefix(is_negative ? 1 : 0);
  if (text.empty() || text.size() > kMaxDigits ||
      text.find_first_not_of("0123456789") != text.npos) {
    return "";
  }
  std::vector<uint8_t> bytes(text.size() * 10 / 24 + 2);
  for (const char digit : text) {
    int carry = digit - '0';
    for (uint8_t& byte : bytes) {
      carry += byte * 10;
      byte = carry & 0xFF;
      carry >>= 8;
    }
  }
  if (is_negative) {
    for (uint8_t& byte : bytes) byte = ~byte;
    for (size_t i = 0; i < bytes.size() && ++bytes[i] == 0;) ++i;
  }
  return {bytes.begin(), bytes.end()};
}

// Returns whether Python accepts `value` as a key or in a set. It refuses a stand-in, which is a
// dict.
bool IsHashable(const Value& value, const std::set<std::string>& trusted) {
  if (value.kind() == kTuple) {
    return std::ranges::all_of(value.items(),
                               [&](const Value& item) { return IsHashable(item, trusted); });
  }
  return value.kind() != kList && value.kind() != kDict && !NeedsStandIn(value, trusted);
}

bool HasHashableKeys(const Value& dict, const std::set<std::string>& trusted) {
  return std::ranges::all_of(dict.entries(),
                             [&](const auto& entry) { return IsHashable(entry.first, trusted); });
}

bool HasOnlyParts(const Value& instance, std::initializer_list<std::string_view> names) {
  return std::ranges::all_of(instance.content().entries(), [&](const auto& part) {
    const std::string name = StringOf(&part.first).value_or("");
    const bool are_arguments = name == "call" || name == "new";
    return std::ranges::count(names, name) > 0 && (!are_arguments || part.second.kind() == kTuple);
  });
}

// Returns whether the tagged `value` can be written without a stand-in. Its parts are not examined.
bool IsWritable(const Value& value, const std::set<std::string>& trusted) {
  const std::string& tag = value.tag();
  const Value& content = value.content();
  if (tag == "int") return !BytesOfDecimal(StringOf(&content).value_or("")).empty();
  if (tag == "bytearray") return content.kind() == kBytes;
  if (tag == "set")
    return content.kind() == kList && IsHashable(Value::Tuple(content.items()), trusted);
  if (tag == kStateDictTag) {
    const Value::Items& parts = ItemsOf(&content);
    return parts.size() == 2 && parts[0].kind() == kDict && HasHashableKeys(parts[0], trusted);
  }
  if (tag == kGlobalTag)
    return DTypeOf(&value) || trusted.contains(StringOf(&content).value_or(""));
  if (!IsInstance(value)) return false;
  if (trusted.contains(tag)) return HasOnlyParts(value, {"call", "new", "state"});
  return (tag == "torch.Size" || tag == "torch.device" || tag == "builtins.complex" ||
          tag == "collections.Counter") &&
         content.entries().size() == 1 && HasOnlyParts(value, {"call"});
}

class Pickler {
 public:
  explicit Pickler(const PickleOptions& options) : options_(options) {}

  std::string Run(const Value& value) && {
    Put(Opcode::kProtocol, uint8_t{2});
    Write(value);
    Put(Opcode::kStop);
    return std::move(out_);
  }

 private:
  template <typename... Operands>
  void Put(Opcode opcode, Operands... operands) {
    AppendScalar(out_, opcode);
    (AppendScalar(out_, operands), ...);
  }

  void Write(const Value& value) {
    switch (value.kind()) {
      case kNull:
        Put(Opcode::kNone);
        break;
      case kBool:
        Put(value.AsBool() ? Opcode::kTrue : Opcode::kFalse);
        break;
      case kInt:
        WriteInt(value.AsInt());
        break;
      case kFloat:
        Put(Opcode::kFloat, __builtin_bswap64(std::bit_cast<uint64_t>(value.AsFloat())));
        break;
      case kString:
        WriteString(value.AsString());
        break;
      case kBytes:
        WriteBytes(value.AsBytes());
        break;
      case kList:
      case kTuple:
        if (value.kind() == kList) Put(Opcode::kEmptyList);
        Put(Opcode::kMark);
        for (const Value& item : value.items()) Write(item);
        Put(value.kind() == kList ? Opcode::kAppends : Opcode::kTuple);
        break;
      case kDict:
        WriteDict(value);
        break;
      case kTagged:
        WriteTagged(value);
    }
  }

  void WriteInt(int64_t value) {
    if (std::in_range<uint8_t>(value)) {
      Put(Opcode::kInt1, static_cast<uint8_t>(value));
    } else if (std::in_range<int32_t>(value)) {
      Put(Opcode::kInt4, static_cast<int32_t>(value));
    } else {
      Put(Opcode::kLong1, uint8_t{sizeof value}, value);
    }
  }

  void WriteString(std::string_view text) {
    if (!std::in_range<int32_t>(text.size())) {
      Fail(ErrorKind::kUnsupported, {{"To leave the object out", {Set(Option::kExclude)}}},
           "an object holds a value of {}, and a pickle that torch loads holds at most 2 GiB.",
           FormatBytes(std::ssize(text)));
    }
    Put(Opcode::kString4, static_cast<uint32_t>(text.size()));
    out_ += text;
  }

  // Protocol 2 has no opcode for bytes, so Python writes a string with one code point per byte.
  void WriteBytes(std::string_view bytes) {
    WriteGlobal("_codecs.encode");
    WriteString(TextOfLatin1(bytes));
    WriteString("latin1");
    Put(Opcode::kTuple2);
    Put(Opcode::kReduce);
  }

  void WriteDict(const Value& dict) {
    Value::Items pairs;
    if (!HasHashableKeys(dict, options_.trusted)) {
      for (const auto& [key, item] : dict.entries()) pairs.push_back(Value::Tuple({key, item}));
      WriteStandIn(std::string(kPairsTag), Value::List(std::move(pairs)));
      return;
    }
    Put(Opcode::kEmptyDict);
    WriteEntries(dict);
  }

  void WriteEntries(const Value& dict) {
    Put(Opcode::kMark);
    for (const auto& [key, item] : dict.entries()) {
      Write(key);
      Write(item);
    }
    Put(Opcode::kSetItems);
  }

  void WriteStandIn(const std::string& tag, const Value& content) {
    Write(Value::Dict({{std::string(kStandInKey), Printable(tag)}, {"value", content}}));
  }

  void WriteGlobal(std::string_view name) {
    const size_t dot = name.rfind('.');
    Put(Opcode::kGlobal);
    out_ += fmt::format("{}\n{}\n", name.substr(0, dot), name.substr(dot + 1));
  }

  void WriteInstance(const Value& value) {
    const Value* call = FindField(value.content(), "call");
    const Value* arguments = call != nullptr ? call : FindField(value.content(), "new");
    WriteGlobal(value.tag());
    Write(arguments != nullptr ? *arguments : Value::Tuple({}));
    Put(call != nullptr ? Opcode::kReduce : Opcode::kNewObject);
    if (const Value* state = FindField(value.content(), "state")) {
      Write(*state);
      Put(Opcode::kBuild);
    }
  }

  void WriteTagged(const Value& value) {
    const std::string& tag = value.tag();
    const Value& content = value.content();
    const bool is_tensor = options_.tensor && (tag == kReferenceTag || tag == kTensorTag);
    if (const Value call = is_tensor ? options_.tensor(value) : Value(); call.kind() != kNull) {
      in_tensor_ = true;
      Write(call);
      in_tensor_ = false;
    } else if (!in_tensor_ && !IsWritable(value, options_.trusted)) {
      WriteStandIn(tag, content);
    } else if (tag == kPersistentIdTag) {
      Write(content);
      Put(Opcode::kPersistentId);
    } else if (tag == kStateDictTag) {
      WriteInstance(Call("collections.OrderedDict", {}));
      WriteEntries(content.items()[0]);
      Write(Value::Dict({{"_metadata", content.items()[1]}}));
      Put(Opcode::kBuild);
    } else if (tag == kGlobalTag) {
      WriteGlobal(content.AsString());
    } else if (tag == "int") {
      const std::string bytes = BytesOfDecimal(content.AsString());
      Put(Opcode::kLong1, static_cast<uint8_t>(bytes.size()));
      out_ += bytes;
    } else {
      WriteInstance(IsInstance(value) ? value : Call("builtins." + tag, {content}));
    }
  }

  const PickleOptions& options_;
  std::string out_;
  // True while the call that rebuilds a tensor is written. That call is ours, so it is trusted.
  bool in_tensor_ = false;
};

}  // namespace

std::string WritePickle(const Value& value, const PickleOptions& options) {
  return Pickler(options).Run(value);
}

bool NeedsStandIn(const Value& value, const std::set<std::string>& trusted) {
  return AnyPart(value, [&](const Value& part) {
    return part.kind() == kTagged && !HasTag(part, kTensorTag) && !HasTag(part, kReferenceTag) &&
           !IsWritable(part, trusted);
  });
}

}  // namespace shardkeep
