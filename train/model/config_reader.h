// Reads the options of a model's config.json, and checks their types.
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

// The options of a config.json, or of an object inside it. A key whose value is null counts as
// absent. The accessors throw Error, naming the file and the key, for a value of the wrong kind or
// one that is not supported.
class ConfigReader {
 public:
  using Keys = std::initializer_list<std::string_view>;

  ConfigReader(Variables values, std::string origin, std::string prefix = "");

  bool Has(std::string_view key) { return Find(key) != nullptr; }
  // Returns whether `key` is present and null, for the keys where that does not mean the default.
  bool IsNull(std::string_view key) { return values_.contains(key) && !Has(key); }

  // Returns the positive integer under the first of `keys` that is present, or else `fallback`.
  // Throws Error if there is neither.
  int64_t Size(Keys keys, std::optional<int64_t> fallback = {});
  std::optional<int64_t> Integer(std::string_view key);
  // Returns the number under `key`, which must not be negative, or else `fallback`. Throws Error if
  // there is neither.
  double Number(std::string_view key, std::optional<double> fallback = {});
  // Returns the number under `key`, which must be at least 0 and less than 1, or else `fallback`.
  float Rate(std::string_view key, float fallback);
  bool Flag(std::string_view key, bool fallback);
  std::string Text(std::string_view key, std::string_view fallback);
  std::vector<std::string> Texts(std::string_view key);
  ConfigReader Section(std::string_view key);

  // Throws Error if any of `keys` is anything but absent, false or empty.
  void RequireOff(Keys keys);
  // Marks `keys` as having no bearing on training, so that UnknownKeys leaves them out.
  void Ignore(Keys keys);

  // Throws Error (kUnsupported) for the value of `key`. `supported` ends the sentence "The trainer
  // supports ...".
  [[noreturn]] void Refuse(std::string_view key, std::string_view supported) const;

  // Returns the keys that are present, and were neither asked for nor ignored.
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
