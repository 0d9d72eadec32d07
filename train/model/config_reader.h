#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "convert/rules/expression.h"

namespace shardkeep::train {

// The options of a config.json, or of an object inside it. A key that is null counts as absent.
// Throws Error, naming the file and the key, for a value of the wrong kind or one not supported.
class ConfigReader {
 public:
  using Keys = std::initializer_list<std::string_view>;

  ConfigReader(Variables values, std::string origin, std::string prefix = "");

  bool Has(std::string_view key) { return Find(key) != nullptr; }
  // Where null does not mean the default.
  bool IsNull(std::string_view key) { return values_.contains(key) && !Has(key); }

  // Positive. The first of `keys` that is present counts. Without a fallback, one must be.
  int64_t Size(Keys keys, std::optional<int64_t> fallback = {});
  std::optional<int64_t> Integer(std::string_view key);
  // Not negative.
  double Number(std::string_view key, std::optional<double> fallback = {});
  // Less than 1.
  float Rate(std::string_view key, float fallback);
  bool Flag(std::string_view key, bool fallback);
  std::string Text(std::string_view key, std::string_view fallback);
  std::vector<std::string> Texts(std::string_view key);
  ConfigReader Section(std::string_view key);

  // Refuses each of `keys` that is anything but absent, false or empty.
  void RequireOff(Keys keys);
  // Declares keys to have no bearing on training.
  void Ignore(Keys keys);

  // `supported` ends the sentence "The trainer supports ...".
  [[noreturn]] void Refuse(std::string_view key, std::string_view supported) const;

  // Those that were neither asked for nor ignored.
  std::vector<std::string> UnknownKeys() const;

 private:
  const Value* Find(std::string_view key);
  const Value* Expect(std::string_view key, Value::Kind kind, std::string_view expected);
  [[noreturn]] void FailExpected(std::string_view key, std::string_view expected) const;

  Variables values_;
  std::string origin_;
  std::string prefix_;
  std::set<std::string, std::less<>> known_;
};

}  // namespace shardkeep::train
