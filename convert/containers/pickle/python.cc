#include "convert/containers/pickle/python.h"

#include <algorithm>
#include <array>
#include <utility>

namespace shardkeep {
namespace {

using enum Value::Kind;

constexpr auto kTorchDTypes = std::to_array<std::pair<DType, std::string_view>>({
    {DType::kBool, "torch.bool"},
    {DType::kU8, "torch.uint8"},
    {DType::kI8, "torch.int8"},
    {DType::kU16, "torch.uint16"},
    {DType::kI16, "torch.int16"},
    {DType::kU32, "torch.uint32"},
    {DType::kI32, "torch.int32"},
    {DType::kU64, "torch.uint64"},
    {DType::kI64, "torch.int64"},
    {DType::kF16, "torch.float16"},
    {DType::kBF16, "torch.bfloat16"},
    {DType::kF32, "torch.float32"},
    {DType::kF64, "torch.float64"},
    {DType::kC64, "torch.complex64"},
    {DType::kF8E4M3, "torch.float8_e4m3fn"},
    {DType::kF8E5M2, "torch.float8_e5m2"},
    {DType::kF8E4M3Fnuz, "torch.float8_e4m3fnuz"},
    {DType::kF8E5M2Fnuz, "torch.float8_e5m2fnuz"},
    {DType::kF8E8M0, "torch.float8_e8m0fnu"},
    {DType::kF4, "torch.float4_e2m1fn_x2"},
});

const Value* FindEntry(const Value* dict, std::string_view name) {
  if (dict == nullptr || dict->kind() != kDict) return nullptr;
  for (const auto& [key, item] : dict->entries()) {
    if (key.kind() == kString && key.AsString() == name) return &item;
  }
  return nullptr;
}

// Returns the argument if `value` is a call with exactly one, and otherwise `value` itself.
const Value* Unwrapped(const Value* value) {
  if (value == nullptr || !IsInstance(*value)) return value;
  const Value* arguments = FindEntry(&value->content(), "call");
  const bool has_one =
      arguments != nullptr && IsSequence(*arguments) && arguments->items().size() == 1;
  return has_one ? arguments->items().data() : value;
}

bool HasKind(const Value* value, Value::Kind kind) {
  return value != nullptr && value->kind() == kind;
}

}  // namespace

bool HasTag(const Value& value, std::string_view tag) {
  return value.kind() == kTagged && value.tag() == tag;
}

bool IsSequence(const Value& value) { return value.kind() == kList || value.kind() == kTuple; }

const Value::Items& ItemsOf(const Value* value) {
  static const Value::Items none;
  return value != nullptr && IsSequence(*value) ? value->items() : none;
}

const Value::Entries& EntriesOf(const Value* value) {
  static const Value::Entries none;
  return value != nullptr && value->kind() == kDict ? value->entries() : none;
}

const Value* FieldOf(const Value* value, std::string_view name) {
  return value != nullptr ? FindField(*value, name) : nullptr;
}

bool IsInstance(const Value& value) {
  return value.kind() == kTagged && value.tag().find('.') != std::string::npos &&
         value.content().kind() == kDict;
}

const Value* FindField(const Value& value, std::string_view name) {
  if (!IsInstance(value)) return FindEntry(&value, name);
  const Value* attribute = FindEntry(FindEntry(&value.content(), "state"), name);
  return attribute != nullptr ? attribute : FindEntry(FindEntry(&value.content(), "entries"), name);
}

std::optional<int64_t> IntOf(const Value* value) {
  value = Unwrapped(value);
  return HasKind(value, kInt) ? std::optional(value->AsInt()) : std::nullopt;
}

std::optional<double> FloatOf(const Value* value) {
  if (HasKind(value, kInt)) return static_cast<double>(value->AsInt());
  return HasKind(value, kFloat) ? std::optional(value->AsFloat()) : std::nullopt;
}

std::optional<bool> BoolOf(const Value* value) {
  return HasKind(value, kBool) ? std::optional(value->AsBool()) : std::nullopt;
}

std::optional<std::string> StringOf(const Value* value) {
  return HasKind(value, kString) ? std::optional(value->AsString()) : std::nullopt;
}

std::optional<Dims> DimsOf(const Value* value) {
  value = Unwrapped(value);
  if (value == nullptr || !IsSequence(*value)) return std::nullopt;
  Dims dims;
  for (const Value& item : value->items()) {
    if (item.kind() != kInt) return std::nullopt;
    dims.push_back(item.AsInt());
  }
  return dims;
}

std::optional<DType> DTypeOf(const Value* value) {
  if (value == nullptr || !HasTag(*value, kGlobalTag)) return std::nullopt;
  return ParseTorchDType(StringOf(&value->content()).value_or(""));
}

std::optional<size_t> ReferenceOf(const Value* value) {
  if (value == nullptr || !HasTag(*value, kReferenceTag)) return std::nullopt;
  return IntOf(&value->content());
}

std::string KeyName(const Value& key) {
  return key.kind() == kString ? key.AsString() : FormatValue(key);
}

bool AnyPart(const Value& value, const std::function<bool(const Value&)>& matches) {
  const auto holds = [&](const Value& part) { return AnyPart(part, matches); };
  if (matches(value)) return true;
  if (IsSequence(value)) return std::ranges::any_of(value.items(), holds);
  if (value.kind() == kTagged) return holds(value.content());
  return value.kind() == kDict && std::ranges::any_of(value.entries(), [&](const auto& entry) {
           return holds(entry.first) || holds(entry.second);
         });
}

Value WithReferencesReplaced(const Value& value,
                             const std::function<Value(const Value&)>& replace) {
  const auto replaced = [&](const Value& part) { return WithReferencesReplaced(part, replace); };
  if (HasTag(value, kReferenceTag)) return replace(value);
  if (value.kind() == kTagged) return Value::Tagged(value.tag(), replaced(value.content()));
  if (value.kind() == kDict) {
    Value::Entries entries;
    for (const auto& [key, item] : value.entries())
      entries.emplace_back(replaced(key), replaced(item));
    return Value::Dict(std::move(entries));
  }
  if (!IsSequence(value)) return value;
  Value::Items items;
  for (const Value& item : value.items()) items.push_back(replaced(item));
  return value.kind() == kList ? Value::List(std::move(items)) : Value::Tuple(std::move(items));
}

Value Global(std::string name) { return Value::Tagged(std::string(kGlobalTag), std::move(name)); }

Value Call(std::string function, Value::Items arguments) {
  return Value::Tagged(std::move(function),
                       Value::Dict({{"call", Value::Tuple(std::move(arguments))}}));
}

Value Instance(std::string type, Value state) {
  Value::Entries parts;
  if (state.kind() != kNull) parts.emplace_back("state", std::move(state));
  return Value::Tagged(std::move(type), Value::Dict(std::move(parts)));
}

Value TorchSize(const Dims& shape) {
  return Call("torch.Size", {Value::Tuple({shape.begin(), shape.end()})});
}

Value Reference(size_t tensor) { return Value::Tagged(std::string(kReferenceTag), tensor); }

Value InlineArray(std::string_view tag, DType dtype, const Dims& shape, std::string data) {
  return Value::Tagged(std::string(tag),
                       Value::Dict({{"dtype", std::string(DTypeName(dtype))},
                                    {"shape", Value::List({shape.begin(), shape.end()})},
                                    {"data", Value::Bytes(std::move(data))}}));
}

std::optional<std::string_view> TorchDTypeName(DType dtype) {
  for (const auto& [known, name] : kTorchDTypes) {
    if (known == dtype) return name;
  }
  return std::nullopt;
}

std::optional<DType> ParseTorchDType(std::string_view name) {
  for (const auto& [dtype, known] : kTorchDTypes) {
    if (known == name) return dtype;
  }
  return std::nullopt;
}

}  // namespace shardkeep
