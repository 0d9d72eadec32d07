// The values that a checkpoint stores beside its tensors.
#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace shardkeep {

// Holds any part of a training state that is not a tensor, such as a step count, a scheduler's
// fields or a file. A Value is immutable, so copies share their contents and are cheap at any size.
class Value {
 public:
  // The numbers are part of the file format.
  enum class Kind : uint8_t {
    kNull = 0,
    kBool = 1,
    kInt = 2,
    kFloat = 3,
    kString = 4,
    kBytes = 5,
    kList = 6,
    kTuple = 7,
    kDict = 8,
    kTagged = 9,
  };

  using Items = std::vector<Value>;
  using Entries = std::vector<std::pair<Value, Value>>;

  Value() = default;
  Value(bool value) : kind_(Kind::kBool), bits_(value ? 1 : 0) {}
  // An unsigned value of 2^63 or more, such as a seed, becomes Tagged("int", its decimal digits).
  template <std::integral T>
  Value(T value) : kind_(Kind::kInt), bits_(static_cast<int64_t>(value)) {
    if (value > 0 && bits_ < 0) *this = Tagged("int", std::to_string(value));
  }
  Value(double value);
  // Throws Error (kInvalidArgument) unless `text` is UTF-8.
  Value(std::string text);
  Value(const char* text) : Value(std::string(text)) {}

  static Value Bytes(std::string bytes);
  static Value List(Items items);
  static Value Tuple(Items items);
  // Returns a dict. Its keys may be any values, and keep their order.
  static Value Dict(Entries entries);
  // Returns plain data, `content`, that represents a value of the type named `tag`, such as a set
  // or an instance of a class. The engine stores it and never interprets it.
  static Value Tagged(std::string tag, Value content);

  Kind kind() const { return kind_; }

  // Each accessor throws Error (kInvalidArgument) for a value of another kind.
  bool AsBool() const;
  int64_t AsInt() const;
  uint64_t AsUnsigned() const;
  double AsFloat() const;
  const std::string& AsString() const;
  const std::string& AsBytes() const;
  const Items& items() const;  // Returns the items of a list or a tuple.
  const Entries& entries() const;
  const std::string& tag() const;
  const Value& content() const;

  // Returns the entry `key` of a dict. Throws Error (kNotFound) if there is none.
  const Value& at(const Value& key) const;

  // The comparison is exact: kinds and order count, and floats are compared by their bits.
  bool operator==(const Value& other) const;

 private:
  struct Contents;

  Value(Kind kind, Contents contents);
  void Expect(Kind kind) const;

  Kind kind_ = Kind::kNull;
  int64_t bits_ = 0;
  std::shared_ptr<const Contents> contents_;
};

// Returns `value` on one line, much as Python would print it, shortened to about `max_length`
// bytes.
std::string FormatValue(const Value& value, size_t max_length = 80);

}  // namespace shardkeep
