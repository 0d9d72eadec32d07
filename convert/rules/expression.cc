#include "convert/rules/expression.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <optional>
#include <utility>
#include <vector>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/model/limits.h"
#include "convert/containers/pickle/python.h"

namespace shardkeep {
namespace {

using Kind = Value::Kind;

std::optional<double> NumberOf(const Value& value) {
  if (value.kind() == Kind::kBool) return value.AsBool() ? 1 : 0;
  if (value.kind() == Kind::kInt) return static_cast<double>(value.AsInt());
  if (value.kind() == Kind::kFloat) return value.AsFloat();
  return std::nullopt;
}

// Returns the result of an arithmetic `operation`, or None on overflow or if an operand is not an
// integer. Rule files compute nothing but sizes.
Value Calculate(char operation, const Value& left, const Value& right) {
  if (left.kind() != Kind::kInt || right.kind() != Kind::kInt) return {};
  const int64_t a = left.AsInt();
  const int64_t b = right.AsInt();
  if (operation == '/') return a >= 0 && b > 0 ? Value(a / b) : Value();
  int64_t result = 0;
  if (operation == '+' && __builtin_add_overflow(a, b, &result)) return {};
  if (operation == '-' && __builtin_sub_overflow(a, b, &result)) return {};
  if (operation == '*' && __builtin_mul_overflow(a, b, &result)) return {};
  return result;
}

Value ItemOf(const Value& container, const Value& key) {
  if (key.kind() == Kind::kString) {
    const Value* field = FindField(container, key.AsString());
    return field != nullptr ? *field : Value();
  }
  const bool is_there = IsSequence(container) && key.kind() == Kind::kInt && key.AsInt() >= 0 &&
                        key.AsInt() < std::ssize(container.items());
  return is_there ? container.items()[key.AsInt()] : Value();
}

bool IsIn(const Value& value, const Value& list) {
  return IsSequence(list) && std::ranges::any_of(list.items(), [&](const Value& item) {
           return AreEqual(value, item);
         });
}

bool IsWordCharacter(char c) {
  return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_';
}

// A recursive-descent parser that evaluates as it parses. Nothing has side effects, so both sides
// of `or` and `if` are evaluated.
class Evaluator {
 public:
  Evaluator(std::string_view text, const Variables& variables)
      : text_(text), rest_(text), variables_(variables) {}

  Value Run() {
    Value value = Conditional();
    if (!Trimmed(rest_).empty()) Refuse("an operator");
    return value;
  }

  const std::vector<std::string>& names() const { return names_; }

 private:
  [[noreturn]] void Refuse(std::string_view expected) const {
    Fail(ErrorKind::kInvalidArgument, "expected {} after {}", expected,
         Quoted(text_.substr(0, rest_.data() - text_.data())));
  }

  bool Accept(std::string_view token) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
    if (!rest_.starts_with(token)) return false;
    const bool continues = rest_.size() > token.size() && IsWordCharacter(rest_[token.size()]);
    if (IsWordCharacter(token.back()) && continues) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void Expect(std::string_view token) {
    if (!Accept(token)) Refuse(Quoted(token));
  }

  Value Conditional() {
    if (++depth_ > kMaxValueDepth) Refuse("less nesting");
    Value value = Or();
    if (Accept("if")) {
      const bool holds = IsTrue(Or());
      Expect("else");
      const Value otherwise = Conditional();
      if (!holds) value = otherwise;
    }
    --depth_;
    return value;
  }

  Value Or() {
    Value value = And();
    while (Accept("or")) {
      const Value next = And();
      if (!IsTrue(value)) value = next;
    }
    return value;
  }

  Value And() {
    Value value = Not();
    while (Accept("and")) {
      const Value next = Not();
      if (IsTrue(value)) value = next;
    }
    return value;
  }

  Value Not() { return Accept("not") ? Value(!IsTrue(Comparison())) : Comparison(); }

  Value Comparison() {
    Value left = Sum();
    if (Accept("==")) return AreEqual(left, Sum());
    if (Accept("!=")) return !AreEqual(left, Sum());
    if (Accept("in")) return IsIn(left, Sum());
    if (Accept("not")) {
      Expect("in");
      return !IsIn(left, Sum());
    }
    for (const std::string_view relation : {"<=", ">=", "<", ">"}) {
      if (!Accept(relation)) continue;
      const std::optional<double> a = NumberOf(left);
      const std::optional<double> b = NumberOf(Sum());
      if (!a || !b) return false;
      return (relation[0] == '<' ? *a < *b : *a > *b) || (relation.size() == 2 && *a == *b);
    }
    return left;
  }

  Value Sum() {
    Value value = Product();
    for (bool adds = Accept("+"); adds || Accept("-"); adds = Accept("+"))
      value = Calculate(adds ? '+' : '-', value, Product());
    return value;
  }

  Value Product() {
    Value value = Item();
    for (bool times = Accept("*"); times || Accept("//"); times = Accept("*"))
      value = Calculate(times ? '*' : '/', value, Item());
    return value;
  }

  Value Item() {
    Value value = Atom();
    while (Accept("[")) {
      value = ItemOf(value, Conditional());
      Expect("]");
    }
    return value;
  }

  Value Atom() {
    if (Accept("None")) return {};
    if (Accept("True")) return true;
    if (Accept("False")) return false;
    if (Accept("'")) return Text();
    if (Accept("[")) return Value::List(Items("]", Conditional()));
    if (Accept("{")) return Dict();
    if (Accept("(")) {
      Value first = Conditional();
      return Accept(")") ? first : Value::Tuple(Items(")", first));
    }
    if (rest_.empty() || !IsWordCharacter(rest_[0])) Refuse("a value");
    return rest_[0] >= '0' && rest_[0] <= '9' ? Number() : Variable();
  }

  Value::Items Items(std::string_view end, const Value& first) {
    Value::Items items = {first};
    while (Accept(",")) items.push_back(Conditional());
    Expect(end);
    return items;
  }

  Value Dict() {
    Value::Entries entries;
    do {
      Expect("'");
      Value key = Text();
      Expect(":");
      entries.emplace_back(std::move(key), Conditional());
    } while (Accept(","));
    Expect("}");
    return Value::Dict(std::move(entries));
  }

  Value Text() {
    const size_t end = rest_.find('\'');
    if (end == std::string_view::npos) Refuse("a closing quote");
    std::string text(rest_.substr(0, end));
    rest_.remove_prefix(end + 1);
    return text;
  }

  Value Number() {
    double number = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), number);
    if (error != std::errc()) Refuse("a number");
    const std::optional<int64_t> whole = ParseDecimal(rest_.substr(0, end - rest_.data()));
    rest_.remove_prefix(end - rest_.data());
    return whole ? Value(*whole) : Value(number);
  }

  Value Variable() {
    const std::string name(rest_.begin(), std::ranges::find_if_not(rest_, IsWordCharacter));
    rest_.remove_prefix(name.size());
    if (std::ranges::count(names_, name) == 0) names_.push_back(name);
    const auto found = variables_.find(name);
    return found != variables_.end() ? found->second : Value();
  }

  std::string_view text_;
  std::string_view rest_;
  const Variables& variables_;
  std::vector<std::string> names_;
  int depth_ = 0;
};

}  // namespace

Value Evaluate(std::string_view expression, const Variables& variables) {
  return Evaluator(expression, variables).Run();
}

bool IsTrue(const Value& value) {
  if (const std::optional<double> number = NumberOf(value)) return *number != 0;
  if (IsSequence(value)) return !value.items().empty();
  if (value.kind() == Kind::kDict) return !value.entries().empty();
  if (value.kind() == Kind::kString) return !value.AsString().empty();
  return value.kind() != Kind::kNull;
}

bool AreEqual(const Value& a, const Value& b) {
  if (NumberOf(a) || NumberOf(b)) return NumberOf(a) == NumberOf(b);
  if (IsSequence(a) && IsSequence(b)) return std::ranges::equal(a.items(), b.items(), AreEqual);
  if (a.kind() != Kind::kDict || b.kind() != Kind::kDict) return a == b;
  return std::ranges::equal(a.entries(), b.entries(), [](const auto& x, const auto& y) {
    return x.first == y.first && AreEqual(x.second, y.second);
  });
}

bool Holds(std::string_view condition, const Variables& variables) {
  return IsTrue(Evaluate(condition, variables));
}

std::string DescribeNames(std::string_view expression, const Variables& variables) {
  Evaluator evaluator(expression, variables);
  evaluator.Run();
  return DescribeValues(evaluator.names(), variables);
}

std::string DescribeValues(std::span<const std::string> names, const Variables& variables) {
  std::string text;
  for (size_t i = 0; i < std::min(names.size(), kMaxListedNames); ++i) {
    if (i > 0) text += i + 1 == names.size() ? " and " : ", ";
    text += fmt::format("{} is {}", names[i], FormatValue(Evaluate(names[i], variables)));
  }
  if (names.size() > kMaxListedNames)
    text += fmt::format(", and so on for {} more", names.size() - kMaxListedNames);
  return text;
}

}  // namespace shardkeep
