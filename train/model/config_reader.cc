#include "train/model/config_reader.h"

#include <utility>

#include "ckpt/base/fail.h"

namespace shardkeep::train {
namespace {

using Kind = Value::Kind;

// This limit is far above any model's sizes, and small enough that the product of two sizes cannot
// overflow.
constexpr int64_t kLargestSize = int64_t{1} << 24;

}  // namespace

ConfigReader::ConfigReader(Variables values, std::string origin, std::string prefix)
    : values_(std::move(values)), origin_(std::move(origin)), prefix_(std::move(prefix)) {}

const Value* ConfigReader::Find(std::string_view key) {
  known_.emplace(key);
  const auto found = values_.find(key);
  return found == values_.end() || found->second.kind() == Kind::kNull ? nullptr : &found->second;
}

void ConfigReader::FailExpected(std::string_view key, std::string_view expected) const {
  const auto found = values_.find(key);
  Fail(ErrorKind::kInvalidArgument, "{}: {}{} is {}, but must be {}.", origin_, prefix_, key,
       found == values_.end() ? "missing" : FormatValue(found->second), expected);
}

const Value* ConfigReader::Expect(std::string_view key, Kind kind, std::string_view expected) {
  const Value* value = Find(key);
  if (value != nullptr && value->kind() != kind) FailExpected(key, expected);
  return value;
}

int64_t ConfigReader::Size(Keys keys, std::optional<int64_t> fallback) {
  const std::string expected = fmt::format("a whole number from 1 to {}", kLargestSize);
  Ignore(keys);
  for (const std::string_view key : keys) {
    const Value* value = Expect(key, Kind::kInt, expected);
    if (value == nullptr) continue;
    if (value->AsInt() < 1 || value->AsInt() > kLargestSize) FailExpected(key, expected);
    return value->AsInt();
  }
  if (!fallback) FailExpected(*keys.begin(), expected);
  return *fallback;
}

std::optional<int64_t> ConfigReader::Integer(std::string_view key) {
  const Value* value = Expect(key, Kind::kInt, "a whole number");
  return value == nullptr ? std::nullopt : std::optional(value->AsInt());
}

double ConfigReader::Number(std::string_view key, std::optional<double> fallback) {
  const Value* value = Find(key);
  double number = value == nullptr ? fallback.value_or(-1) : -1;
  if (value != nullptr && value->kind() == Kind::kInt) number = static_cast<double>(value->AsInt());
  if (value != nullptr && value->kind() == Kind::kFloat) number = value->AsFloat();
  if (number < 0) FailExpected(key, "a number that is not negative");
  return number;
}

float ConfigReader::Rate(std::string_view key, float fallback) {
  const auto rate = static_cast<float>(Number(key, fallback));
  if (rate >= 1) FailExpected(key, "less than 1");
  return rate;
}

bool ConfigReader::Flag(std::string_view key, bool fallback) {
  const Value* value = Expect(key, Kind::kBool, "true or false");
  return value == nullptr ? fallback : value->AsBool();
}

std::string ConfigReader::Text(std::string_view key, std::string_view fallback) {
  const Value* value = Expect(key, Kind::kString, "a string");
  return value == nullptr ? std::string(fallback) : value->AsString();
}

std::vector<std::string> ConfigReader::Texts(std::string_view key) {
  std::vector<std::string> texts;
  if (const Value* list = Expect(key, Kind::kList, "a list of strings")) {
    for (const Value& item : list->items()) {
      if (item.kind() != Kind::kString) FailExpected(key, "a list of strings");
      texts.push_back(item.AsString());
    }
  }
  return texts;
}

ConfigReader ConfigReader::Section(std::string_view key) {
  Variables values;
  if (const Value* section = Expect(key, Kind::kDict, "an object")) {
    for (const auto& [name, value] : section->entries()) values[name.AsString()] = value;
  }
  return {std::move(values), origin_, fmt::format("{}{}.", prefix_, key)};
}

void ConfigReader::RequireOff(Keys keys) {
  for (const std::string_view key : keys) {
    const Value* value = Find(key);
    if (value != nullptr && IsTrue(*value)) Refuse(key, "only models without it");
  }
}

void ConfigReader::Ignore(Keys keys) {
  for (const std::string_view key : keys) known_.emplace(key);
}

void ConfigReader::Refuse(std::string_view key, std::string_view supported) const {
  const auto found = values_.find(key);
  Fail(ErrorKind::kUnsupported, "{}: {}{} is {}. The trainer supports {}.", origin_, prefix_, key,
       found == values_.end() ? "missing" : FormatValue(found->second), supported);
}

std::vector<std::string> ConfigReader::UnknownKeys() const {
  std::vector<std::string> keys;
  for (const auto& [key, value] : values_) {
    if (!known_.contains(key) && value.kind() != Kind::kNull) keys.push_back(key);
  }
  return keys;
}

}  // namespace shardkeep::train
