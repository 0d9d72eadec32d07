#include "convert/containers/pickle/unpickle.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/model/limits.h"
#include "convert/containers/pickle/code_points.h"
#include "convert/containers/pickle/numpy.h"
#include "convert/containers/pickle/pickle_writer.h"
#include "convert/containers/pickle/python.h"

namespace shardkeep {
namespace {

using enum PyNode::Kind;

// Python itself refuses to print integers that are much longer.
constexpr size_t kMaxLongBytes = 2048;

std::string DecimalOf(std::string_view little_endian) {
  std::vector<uint8_t> bytes(little_endian.rbegin(), little_endian.rend());
  const bool is_negative = bytes.front() >= 0x80;
  if (is_negative) {
    for (uint8_t& byte : bytes) byte = ~byte;
    for (size_t i = bytes.size(); i > 0 && ++bytes[i - 1] == 0;) --i;
  }
  std::string digits;
  do {
    int remainder = 0;
    for (uint8_t& byte : bytes) {
      const int dividend = remainder * 256 + byte;
      byte = dividend / 10;
      remainder = dividend % 10;
    }
    digits += static_cast<char>('0' + remainder);
  } while (std::ranges::any_of(bytes, std::identity()));
  if (is_negative) digits += '-';
  return {digits.rbegin(), digits.rend()};
}

// If `dict` is a stand-in, which WritePickle leaves in place of a value that a pickle must not
// name, returns that value. Otherwise returns `dict`.
Value WithoutStandIn(Value dict) {
  const std::optional<std::string> tag = StringOf(FindField(dict, kStandInKey));
  const Value* content = FindField(dict, "value");
  if (dict.entries().size() != 2 || !tag || content == nullptr || tag == kReferenceTag ||
      tag == kPersistentIdTag)
    return dict;
  if (tag != kPairsTag || !IsSequence(*content)) return Value::Tagged(*tag, *content);
  Value::Entries entries;
  for (const Value& pair : content->items()) {
    if (!IsSequence(pair) || pair.items().size() != 2) return dict;
    entries.emplace_back(pair.items()[0], pair.items()[1]);
  }
  return Value::Dict(std::move(entries));
}

class Unpickler {
 public:
  Unpickler(const Pickle& pickle, const NodeHook& hook)
      : pickle_(pickle), hook_(hook), allowance_(64 * kMiB + 32 * pickle.size_bytes()) {}

  Value Make(PyNode node) {
    constexpr int64_t kBytesPerValue = 16;
    Spend(kBytesPerValue);
    if (node.Is(kNone)) return {};
    if (node.Is(kBool)) return node.integer() != 0;
    if (node.Is(kInt)) return node.integer();
    if (node.Is(kFloat)) return node.real();
    const auto [place, is_new] = made_.try_emplace(node.id());
    Made& made = place->second;
    if (!is_new && !made.value) return Value::Tagged("cycle", {});
    if (!is_new) {
      Spend(made.cost);
      Reach(depth_ + made.height);
      return *made.value;
    }
    const int64_t before = spent_;
    const int deepest = std::exchange(deepest_, depth_);
    // An object nests deeper as a Value: it takes a tag and a dict, and an array also a list.
    const int levels = node.IsObject() ? 3 : 2;
    Reach(depth_ += levels);
    Spend(std::ssize(node.text()));
    made.value = MakeCompound(node);
    depth_ -= levels;
    made.cost = spent_ - before;
    made.height = deepest_ - depth_;
    Reach(deepest);
    return *made.value;
  }

 private:
  // A node that has been converted. A second use shares the Value but pays its cost again, since
  // code that walks the result visits it twice.
  struct Made {
    std::optional<Value> value;  // The value is empty while its parts are being converted.
    int64_t cost = 0;
    int height = 0;
  };

  [[noreturn]] void Refuse(std::string_view problem) const {
    Fail(ErrorKind::kUnsupported, "{}: its pickle {}. Save the state again with plainer values.",
         pickle_.origin(), problem);
  }

  void Spend(int64_t bytes) {
    spent_ += bytes;
    if (spent_ > allowance_) Refuse("repeats its parts so often that it would not fit in memory");
  }

  void Reach(int depth) {
    if (depth > kMaxValueDepth) Refuse("is nested too deep");
    deepest_ = std::max(deepest_, depth);
  }

  Value::Items Items(PyNode node) {
    Value::Items items;
    items.reserve(node.size());
    for (size_t i = 0; i < node.size(); ++i) items.push_back(Make(node[i]));
    return items;
  }

  void AddEntry(Value::Entries& entries, PyNode key, PyNode item) {
    Value made_key = Make(key);
    entries.emplace_back(std::move(made_key), Make(item));
  }

  Value Dict(PyNode node, Value::Entries entries = {}) {
    for (size_t i = 0; i < node.size(); i += 2) AddEntry(entries, node[i], node[i + 1]);
    return WithoutStandIn(Value::Dict(std::move(entries)));
  }

  Value MakeCompound(PyNode node) {
    const std::string_view text = node.text();
    switch (node.kind()) {
      case kLong:
        if (text.size() > kMaxLongBytes) Refuse("has an integer of thousands of digits");
        Spend(std::ssize(text) * std::ssize(text));
        return Value::Tagged("int", DecimalOf(text));
      case kString:
        if (IsUtf8(text)) return std::string(text);
        return Value::Tagged("surrogates", Value::Bytes(std::string(text)));
      case kBytes:
        return Value::Bytes(std::string(text));
      case kByteArray:
        return Value::Tagged("bytearray", Value::Bytes(std::string(text)));
      case kTuple:
        return Value::Tuple(Items(node));
      case kList:
        return Value::List(Items(node));
      case kDict:
        return Dict(node);
      case kSet:
      case kFrozenSet:
        return Value::Tagged(node.Is(kSet) ? "set" : "frozenset", Value::List(Items(node)));
      case kGlobal:
        return Global(std::string(text));
      default:
        if (std::optional<Value> own = hook_ ? hook_(node) : std::nullopt) return *own;
        if (node.Is(kPersistentId)) return Call("pickle.persistent_id", Items(node));
        if (std::optional<Value> known = Known(node)) return *known;
        return Inert(node);
    }
  }

  std::optional<Value> Known(PyNode node) {
    const std::string_view name = node.type_name();
    const PyNode first = node.arguments()[0];
    if (name == "collections.OrderedDict" || name == "collections.defaultdict") {
      // Python 2 passed an OrderedDict's pairs as an argument.
      Value::Entries entries;
      for (size_t i = 0; i < first.size(); ++i) AddEntry(entries, first[i][0], first[i][1]);
      return Dict(node.added_entries(), std::move(entries));
    }
    if ((name == "builtins.set" || name == "builtins.frozenset") && first.IsSequence()) {
      return Value::Tagged(std::string(name.substr(name.find('.') + 1)), Value::List(Items(first)));
    }
    const bool is_mutable = name == "builtins.bytearray";
    if (is_mutable && node.arguments().size() == 0)
      return Value::Tagged("bytearray", Value::Bytes(""));
    if (std::optional<std::string> bytes = BytesOf(is_mutable ? first : node)) {
      Spend(std::ssize(*bytes));
      const Value value = Value::Bytes(std::move(*bytes));
      return is_mutable ? Value::Tagged("bytearray", value) : value;
    }
    int64_t bytes = 0;
    std::optional<Value> array = NumpyValue(node, bytes);
    Spend(bytes);
    return array;
  }

  Value Inert(PyNode node) {
    Value::Entries parts;
    const auto add = [&](const char* name, PyNode part) {
      if (!part.Is(kNone)) parts.emplace_back(name, Make(part));
    };
    const std::string_view name = node.type_name();
    if (name.empty()) add("function", node.type());
    if (node.Is(kCall) || node.arguments().size() > 0)
      add(node.Is(kCall) ? "call" : "new", node.arguments());
    add("keywords", node.keywords());
    add("state", node.state());
    add("items", node.added_items());
    add("entries", node.added_entries());
    Spend(std::ssize(name));
    return Value::Tagged(std::string(name.empty() ? "pickle.call" : name),
                         Value::Dict(std::move(parts)));
  }

  const Pickle& pickle_;
  const NodeHook& hook_;
  int64_t allowance_;
  int64_t spent_ = 0;
  int depth_ = 0;
  int deepest_ = 0;
  std::unordered_map<uint32_t, Made> made_;
};

}  // namespace

Value ToValue(const Pickle& pickle, PyNode node, const NodeHook& hook) {
  return Unpickler(pickle, hook).Make(node);
}

std::optional<std::string> BytesOf(PyNode node) {
  if (node.Is(kBytes) || node.Is(kByteArray)) return std::string(node.text());
  const PyNode arguments = node.arguments();
  if (node.type_name() == "builtins.bytes" && arguments.size() == 0) return "";
  if (node.type_name() != "_codecs.encode" || !arguments[0].Is(kString) ||
      arguments[1].text() != "latin1") {
    return std::nullopt;
  }
  return Latin1Of(arguments[0].text());
}

std::optional<Dims> ExtentsOf(PyNode node) {
  if (node.type_name() == "torch.Size") node = node.arguments()[0];
  if (!node.IsSequence() || node.size() > kMaxDimensions) return std::nullopt;
  Dims dims(node.size());
  for (size_t d = 0; d < dims.size(); ++d) {
    // Megatron computes some offsets with NumPy, so an item may be a NumPy scalar.
    int64_t unused = 0;
    const Value scalar =
        node[d].Is(kInt) ? node[d].integer() : NumpyValue(node[d], unused).value_or(Value());
    dims[d] = IntOf(&scalar).value_or(-1);
    if (dims[d] < 0) return std::nullopt;
  }
  return dims;
}

}  // namespace shardkeep
