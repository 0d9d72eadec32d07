#include "ckpt/model/value.h"

#include <array>
#include <bit>
#include <charconv>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"

namespace shardkeep {
namespace {

const char* KindName(Value::Kind kind) {
  constexpr std::array kNames = {"null",  "a bool", "an integer", "a float", "a string",
                                 "bytes", "a list", "a tuple",    "a dict",  "a tagged value"};
  return kNames.at(static_cast<size_t>(kind));
}

void Append(const Value& value, size_t limit, std::string& out);

void AppendItems(const Value::Items& items, size_t limit, std::string& out) {
  for (size_t i = 0; i < items.size() && out.size() <= limit; ++i) {
    if (i > 0) out += ", ";
    Append(items[i], limit, out);
  }
}

void AppendEntries(const Value::Entries& entries, size_t limit, std::string& out) {
  for (size_t i = 0; i < entries.size() && out.size() <= limit; ++i) {
    if (i > 0) out += ", ";
    Append(entries[i].first, limit, out);
    out += ": ";
    Append(entries[i].second, limit, out);
  }
}

void Append(const Value& value, size_t limit, std::string& out) {
  using enum Value::Kind;
  switch (value.kind()) {
    case kNull:
      out += "None";
      break;
    case kBool:
      out += value.AsBool() ? "True" : "False";
      break;
    case kInt:
      out += std::to_string(value.AsInt());
      break;
    case kFloat: {
      const std::string text = fmt::format("{}", value.AsFloat());
      out += text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
      break;
    }
    case kString:
      out += Quoted(std::string_view(value.AsString()).substr(0, limit + 4));
      break;
    case kBytes:
      out += fmt::format("<{}>", FormatBytes(std::ssize(value.AsBytes())));
      break;
    case kList:
    case kTuple:
      out += value.kind() == kList ? '[' : '(';
      AppendItems(value.items(), limit, out);
      out += value.kind() == kList ? ']' : ')';
      break;
    case kDict:
      out += '{';
      AppendEntries(value.entries(), limit, out);
      out += '}';
      break;
    case kTagged:
      out += Printable(value.tag()) + '(';
      Append(value.content(), limit, out);
      out += ')';
      break;
  }
}

}  // namespace

struct Value::Contents {
  std::string text;
  Items items;
  Entries entries;

  bool operator==(const Contents&) const = default;
};

Value::Value(Kind kind, Contents contents)
    : kind_(kind), contents_(std::make_shared<const Contents>(std::move(contents))) {}

Value::Value(double value) : kind_(Kind::kFloat), bits_(std::bit_cast<int64_t>(value)) {}

Value::Value(std::string text) : Value(Kind::kString, {.text = std::move(text)}) {
  if (!IsUtf8(contents_->text)) {
    Fail(ErrorKind::kInvalidArgument, "a string is not UTF-8. Store it with Value::Bytes.");
  }
}

Value Value::Bytes(std::string bytes) { return {Kind::kBytes, {.text = std::move(bytes)}}; }
Value Value::List(Items items) { return {Kind::kList, {.items = std::move(items)}}; }
Value Value::Tuple(Items items) { return {Kind::kTuple, {.items = std::move(items)}}; }
Value Value::Dict(Entries entries) { return {Kind::kDict, {.entries = std::move(entries)}}; }
Value Value::Tagged(std::string tag, Value content) {
  return {Kind::kTagged, {.text = std::move(tag), .items = {std::move(content)}}};
}

void Value::Expect(Kind kind) const {
  if (kind_ != kind) {
    Fail(ErrorKind::kInvalidArgument, "expected {}, but the value {} is {}.", KindName(kind),
         FormatValue(*this), KindName(kind_));
  }
}

bool Value::AsBool() const {
  Expect(Kind::kBool);
  return bits_ != 0;
}

int64_t Value::AsInt() const {
  Expect(Kind::kInt);
  return bits_;
}

uint64_t Value::AsUnsigned() const {
  const bool is_long = kind_ == Kind::kTagged && tag() == "int";
  const std::string digits = is_long ? content().AsString() : std::to_string(AsInt());
  uint64_t value = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), value);
  if (std::to_string(value) != digits) {
    Fail(ErrorKind::kInvalidArgument, "{} is no unsigned 64-bit integer.", FormatValue(*this));
  }
  return value;
}

double Value::AsFloat() const {
  Expect(Kind::kFloat);
  return std::bit_cast<double>(bits_);
}

const std::string& Value::AsString() const {
  Expect(Kind::kString);
  return contents_->text;
}

const std::string& Value::AsBytes() const {
  Expect(Kind::kBytes);
  return contents_->text;
}

const Value::Items& Value::items() const {
  if (kind_ != Kind::kTuple) Expect(Kind::kList);
  return contents_->items;
}

const Value::Entries& Value::entries() const {
  Expect(Kind::kDict);
  return contents_->entries;
}

const std::string& Value::tag() const {
  Expect(Kind::kTagged);
  return contents_->text;
}

const Value& Value::content() const {
  Expect(Kind::kTagged);
  return contents_->items[0];
}

const Value& Value::at(const Value& key) const {
  for (const auto& [candidate, value] : entries()) {
    if (candidate == key) return value;
  }
  Fail(ErrorKind::kNotFound, "there is no key {} in {}.", FormatValue(key), FormatValue(*this));
}

bool Value::operator==(const Value& other) const {
  return kind_ == other.kind_ && bits_ == other.bits_ &&
         (contents_ == other.contents_ || *contents_ == *other.contents_);
}

std::string FormatValue(const Value& value, size_t max_length) {
  std::string out;
  Append(value, max_length, out);
  if (out.size() <= max_length) return out;
  return std::string(Utf8Prefix(out, max_length)) + "...";
}

}  // namespace shardkeep
