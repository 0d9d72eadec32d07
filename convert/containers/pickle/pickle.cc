#include "convert/containers/pickle/pickle.h"

#include <algorithm>
#include <array>
#include <bit>
#include <optional>
#include <span>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/io/file_util.h"
#include "convert/containers/pickle/opcodes.h"
#include "convert/containers/pickle/text_opcodes.h"

namespace shardkeep {

class PickleMachine {
 public:
  // The machine reads `range` of `file` into `pickle` as it goes. `file` is null if `pickle` holds
  // all its bytes already.
  PickleMachine(Pickle& pickle, const ReadableFile* file, Range range)
      : pickle_(pickle), file_(file), range_(range) {
    Add({});
    // Small ints share their nodes, since shapes and flags make up much of a checkpoint's pickle.
    for (int value = 0; value < kSharedInts; ++value) Add({Kind::kInt, 0, value});
  }

  void Run() {
    for (auto opcode = Next<Opcode>(); opcode != Opcode::kStop; opcode = Next<Opcode>()) {
      if (!PushScalar(opcode) && !BuildContainer(opcode) && !BuildObject(opcode) &&
          !RunEarlyOpcode(opcode))
        Control(opcode);
    }
    pickle_.root_ = Pop();
    pickle_.size_bytes_ = at_;
  }

 private:
  using Kind = PyNode::Kind;
  using Id = uint32_t;

  static constexpr int kSharedInts = 256;
  static constexpr size_t kMaxNameBytes = 1000;
  static constexpr Id kUnset = ~Id{0};
  enum Part : uint8_t { kState = 3, kItems = 4, kEntries = 5 };

  [[noreturn]] void Refuse(std::string_view problem) const {
    Fail(ErrorKind::kCorrupt, "{}: its pickle is damaged at byte {}: {}. Copy the file again.",
         pickle_.origin_, at_, problem);
  }

  [[noreturn]] void RefuseSize() const {
    Fail(ErrorKind::kUnsupported,
         "{}: its pickle has more than 4 GiB or 2^27 values. Save large data as tensors.",
         pickle_.origin_);
  }

  // Consumes the next `count` bytes, and returns their offset in the pickle.
  int64_t Take(uint64_t count) {
    if (std::cmp_greater(count, range_.size() - at_)) Refuse("it is cut off");
    const int64_t end = at_ + static_cast<int64_t>(count);
    if (end > kMaxPickleBytes) RefuseSize();
    std::string& bytes = pickle_.bytes_;
    if (const int64_t held = std::ssize(bytes); end > held) {
      bytes.resize(std::min(range_.size(), end + std::clamp(held, 4 * kKiB, kMiB)));
      ReadExactly(*file_, range_.begin + held, AsMutableBytes(bytes).subspan(held));
    }
    return std::exchange(at_, end);
  }

  template <typename T>
  T Next() {
    const int64_t place = Take(sizeof(T));
    return LoadScalar<T>(pickle_.bytes_.data() + place);
  }

  std::string Line(size_t max_bytes = kMaxNameBytes) {
    std::string line;
    for (char c = Next<char>(); c != '\n'; c = Next<char>()) {
      if (line.size() == max_bytes) Refuse("a name has no end");
      line += c;
    }
    return line;
  }

  Id Add(Pickle::Node node) {
    if (pickle_.nodes_.size() == kMaxPickleNodes) RefuseSize();
    pickle_.nodes_.push_back(node);
    return static_cast<Id>(pickle_.nodes_.size() - 1);
  }

  Id AddFixed(Kind kind, std::span<const Id> items) {
    const int64_t place = std::ssize(pickle_.fixed_);
    pickle_.fixed_.insert(pickle_.fixed_.end(), items.begin(), items.end());
    return Add({kind, static_cast<uint32_t>(items.size()), place});
  }

  Id AddGrowing(Kind kind) {
    pickle_.growing_.emplace_back();
    return Add({kind, 0, std::ssize(pickle_.growing_) - 1});
  }

  Id AddText(Kind kind, uint64_t size) {
    return Add({kind, static_cast<uint32_t>(size), Take(size)});
  }

  Id AddInt(int64_t value) {
    return value >= 0 && value < kSharedInts ? 1 + value : Add({Kind::kInt, 0, value});
  }

  // Adds the integer in `bytes`, which are at most eight, little-endian, in two's complement.
  Id AddShortLong(std::string_view bytes) {
    int64_t value = !bytes.empty() && (bytes.back() & 0x80) != 0 ? -1 : 0;
    std::memcpy(&value, bytes.data(), bytes.size());
    return AddInt(value);
  }

  Id AddLong(uint64_t size) {
    if (size > sizeof(int64_t)) return AddText(Kind::kLong, size);
    const int64_t place = Take(size);
    return AddShortLong(std::string_view(pickle_.bytes_).substr(place, size));
  }

  template <typename T>
  T Parsed(std::optional<T> argument) const {
    if (!argument) Refuse("an opcode's argument is malformed");
    return std::move(*argument);
  }

  Id AddDecoded(Kind kind, std::string text) {
    pickle_.names_.push_back(std::move(text));
    return Add({kind, 0, -std::ssize(pickle_.names_)});
  }

  Id AddDecimal() {
    constexpr size_t kMaxDigits = 5000;  // Python itself stops at 4,300.
    const std::string line = Line(kMaxDigits);
    if (line == "00" || line == "01") return Add({Kind::kBool, 0, line == "01" ? 1 : 0});
    std::string bytes = Parsed(ParsePickledLong(line));
    return bytes.size() > sizeof(int64_t) ? AddDecoded(Kind::kLong, std::move(bytes))
                                          : AddShortLong(bytes);
  }

  Id AddGlobal(std::string_view module, std::string_view name) {
    if (module.size() + name.size() > 2 * kMaxNameBytes) Refuse("a name is too long");
    // Protocol 2 uses Python 2's names for these two modules.
    if (module == "__builtin__") module = "builtins";
    if (module == "copy_reg") module = "copyreg";
    pickle_.names_.push_back(Printable(fmt::format("{}.{}", module, name)));
    return Add({Kind::kGlobal, 0, std::ssize(pickle_.names_) - 1});
  }

  Id AddObject(Kind kind, Id type, Id arguments, Id keywords = 0) {
    if (!PyNode(pickle_, arguments).Is(Kind::kTuple)) Refuse("a call's arguments are no tuple");
    return AddFixed(kind, std::array<Id, 6>{type, arguments, keywords});
  }

  // Before protocol 2, an instance is made by calling copyreg._reconstructor with its class, its
  // built-in base, and the value of that base. Returns the node that later protocols would give for
  // these `arguments`.
  Id AddReconstructed(PyNode arguments) {
    const PyNode value = arguments[2];
    const bool is_argument =
        !value.Is(Kind::kNone) && !value.Is(Kind::kDict) && !value.Is(Kind::kList);
    const std::array<Id, 1> ids{value.id()};
    return AddFixed(
        Kind::kInstance,
        std::array<Id, 6>{
            arguments[0].id(), AddFixed(Kind::kTuple, std::span(ids).first(is_argument ? 1 : 0)), 0,
            0, value.Is(Kind::kList) ? value.id() : 0, value.Is(Kind::kDict) ? value.id() : 0});
  }

  bool Push(Id id) {
    if (stack_.size() == kMaxPickleNodes) RefuseSize();
    stack_.push_back(id);
    return true;
  }

  template <size_t kCount>
  std::array<Id, kCount> PopMany() {
    if (stack_.size() - (marks_.empty() ? 0 : marks_.back()) < kCount) Refuse("a value is missing");
    std::array<Id, kCount> ids{};
    std::copy(stack_.end() - kCount, stack_.end(), ids.begin());
    stack_.resize(stack_.size() - kCount);
    return ids;
  }

  Id Pop() { return PopMany<1>()[0]; }

  Id Top() {
    Push(Pop());
    return stack_.back();
  }

  std::vector<Id> PopToMark() {
    if (marks_.empty()) Refuse("a mark is missing");
    std::vector<Id> ids(stack_.begin() + marks_.back(), stack_.end());
    stack_.resize(marks_.back());
    marks_.pop_back();
    return ids;
  }

  Id& PartOfTop(Part part) {
    if (!PyNode(pickle_, Top()).IsObject()) Refuse("a plain value is treated as an object");
    return pickle_.fixed_[pickle_.nodes_[Top()].value + part];
  }

  // Adds `items` to the container on top of the stack, or to the object that acts as one.
  bool Extend(Kind kind, std::span<const Id> items) {
    if (kind == Kind::kDict && items.size() % 2 != 0) Refuse("a key has no value");
    Id target = Top();
    if (!PyNode(pickle_, target).Is(kind)) {
      Id& part = PartOfTop(kind == Kind::kDict ? kEntries : kItems);
      if (part == 0) part = AddGrowing(kind == Kind::kDict ? Kind::kDict : Kind::kList);
      target = part;
    }
    std::vector<Id>& held = pickle_.growing_[pickle_.nodes_[target].value];
    held.insert(held.end(), items.begin(), items.end());
    return true;
  }

  void Remember(size_t key) {
    // Picklers number their memo keys from 0, so a key above the number of bytes read is damage.
    if (std::cmp_greater(key, at_)) Refuse("a memo's key is out of range");
    if (key >= memo_.size()) memo_.resize(key + 1, kUnset);
    memo_[key] = Top();
  }

  void Recall(size_t key) {
    if (key >= memo_.size() || memo_[key] == kUnset) Refuse("a memo is used before it is set");
    Push(memo_[key]);
  }

  bool PushScalar(Opcode opcode) {
    using enum Opcode;
    switch (opcode) {
      case kNone:
        return Push(0);
      case kTrue:
      case kFalse:
        return Push(Add({Kind::kBool, 0, opcode == kTrue ? 1 : 0}));
      case kInt1:
        return Push(AddInt(Next<uint8_t>()));
      case kInt2:
        return Push(AddInt(Next<uint16_t>()));
      case kInt4:
        return Push(AddInt(Next<int32_t>()));
      case kLong1:
        return Push(AddLong(Next<uint8_t>()));
      case kLong4:
        return Push(AddLong(Next<uint32_t>()));
      case kFloat:
        return Push(
            Add({Kind::kFloat, 0, static_cast<int64_t>(__builtin_bswap64(Next<uint64_t>()))}));
      case kString1:
      case kOldString1:
        return Push(AddText(Kind::kString, Next<uint8_t>()));
      case kString4:
      case kOldString4:
        return Push(AddText(Kind::kString, Next<uint32_t>()));
      case kString8:
        return Push(AddText(Kind::kString, Next<uint64_t>()));
      case kBytes1:
        return Push(AddText(Kind::kBytes, Next<uint8_t>()));
      case kBytes4:
        return Push(AddText(Kind::kBytes, Next<uint32_t>()));
      case kBytes8:
        return Push(AddText(Kind::kBytes, Next<uint64_t>()));
      case kByteArray:
        return Push(AddText(Kind::kByteArray, Next<uint64_t>()));
      default:
        return false;
    }
  }

  bool BuildContainer(Opcode opcode) {
    using enum Opcode;
    switch (opcode) {
      case kEmptyTuple:
        return Push(AddFixed(Kind::kTuple, {}));
      case kTuple1:
        return Push(AddFixed(Kind::kTuple, PopMany<1>()));
      case kTuple2:
        return Push(AddFixed(Kind::kTuple, PopMany<2>()));
      case kTuple3:
        return Push(AddFixed(Kind::kTuple, PopMany<3>()));
      case kTuple:
        return Push(AddFixed(Kind::kTuple, PopToMark()));
      case kFrozenSet:
        return Push(AddFixed(Kind::kFrozenSet, PopToMark()));
      case kEmptyList:
        return Push(AddGrowing(Kind::kList));
      case kEmptyDict:
        return Push(AddGrowing(Kind::kDict));
      case kEmptySet:
        return Push(AddGrowing(Kind::kSet));
      case kAppend:
        return Extend(Kind::kList, PopMany<1>());
      case kAppends:
        return Extend(Kind::kList, PopToMark());
      case kSetItem:
        return Extend(Kind::kDict, PopMany<2>());
      case kSetItems:
        return Extend(Kind::kDict, PopToMark());
      case kAddItems:
        return Extend(Kind::kSet, PopToMark());
      default:
        return false;
    }
  }

  bool BuildObject(Opcode opcode) {
    using enum Opcode;
    switch (opcode) {
      case kGlobal: {
        const std::string module = Line();
        return Push(AddGlobal(module, Line()));
      }
      case kStackGlobal: {
        const auto [module, name] = PopMany<2>();
        return Push(AddGlobal(PyNode(pickle_, module).text(), PyNode(pickle_, name).text()));
      }
      case kReduce:
      case kNewObject: {
        const auto [type, arguments] = PopMany<2>();
        if (is_early_ && PyNode(pickle_, type).text() == "copyreg._reconstructor")
          return Push(AddReconstructed({pickle_, arguments}));
        return Push(AddObject(opcode == kReduce ? Kind::kCall : Kind::kInstance, type, arguments));
      }
      case kNewObjectEx: {
        const auto [type, arguments, keywords] = PopMany<3>();
        return Push(AddObject(Kind::kInstance, type, arguments, keywords));
      }
      case kOldInstance: {
        const std::vector<Id> ids = PopToMark();
        if (ids.empty()) Refuse("an instance has no class");
        return Push(
            AddObject(Kind::kCall, ids[0], AddFixed(Kind::kTuple, std::span(ids).subspan(1))));
      }
      case kBuild: {
        const Id state = Pop();
        PartOfTop(kState) = state;
        return true;
      }
      case kPersistentId:
        return Push(AddFixed(Kind::kPersistentId, PopMany<1>()));
      default:
        return false;
    }
  }

  // Runs an opcode that only protocols 0 and 1 use.
  bool RunEarlyOpcode(Opcode opcode) {
    using enum Opcode;
    if (opcode == kTextInt && !is_early_) {
      // Python 2 spells an integer of 33 to 64 bits as text in every protocol.
      const Id id = AddDecimal();
      return !std::in_range<int32_t>(PyNode(pickle_, id).integer()) && Push(id);
    }
    if (!is_early_) return false;
    switch (opcode) {
      case kTextInt:
      case kTextLong:
        return Push(AddDecimal());
      case kTextFloat:
        return Push(
            Add({Kind::kFloat, 0, std::bit_cast<int64_t>(Parsed(ParsePickledFloat(Line())))}));
      case kTextString:
        return Push(AddDecoded(Kind::kString, Parsed(ParsePickledUnicode(Line(kMaxPickleBytes)))));
      case kTextOldString:
        return Push(AddDecoded(Kind::kString, Parsed(ParsePickledRepr(Line(kMaxPickleBytes)))));
      case kList:
      case kDict: {
        const Kind kind = opcode == kList ? Kind::kList : Kind::kDict;
        const std::vector<Id> items = PopToMark();
        return Push(AddGrowing(kind)) && Extend(kind, items);
      }
      case kTextInstance: {
        const std::string module = Line();
        const Id type = AddGlobal(module, Line());
        return Push(AddObject(Kind::kCall, type, AddFixed(Kind::kTuple, PopToMark())));
      }
      case kTextPut:
        Remember(Parsed(ParseDecimal(Line())));
        return true;
      case kTextGet:
        Recall(Parsed(ParseDecimal(Line())));
        return true;
      case kTextPersistentId:
        Fail(ErrorKind::kUnsupported,
             "{}: its tensors were saved with pickle protocol 0, which PyTorch cannot load either. "
             "Save it again without pickle_protocol=0.",
             pickle_.origin_);
      default:
        return false;
    }
  }

  void Control(Opcode opcode) {
    using enum Opcode;
    switch (opcode) {
      case kProtocol:
        is_early_ = false;
        if (const int protocol = Next<uint8_t>(); protocol > 5) {
          Fail(ErrorKind::kUnsupported,
               "{}: its pickle has protocol {}, and the newest that is known is 5. Save it again "
               "with that, or copy it again.",
               pickle_.origin_, protocol);
        }
        break;
      case kFrame:
        Next<uint64_t>();
        break;
      case kMark:
        if (marks_.size() == kMaxPickleNodes) RefuseSize();
        marks_.push_back(stack_.size());
        break;
      case kExtension1:
      case kExtension2:
      case kExtension4:
        Fail(ErrorKind::kUnsupported,
             "{}: its pickle names a class by a code of copyreg.add_extension, which only the "
             "program that wrote it knows. Save it again without that, or copy it again.",
             pickle_.origin_);
      case kPop:
        // Protocol 0 also uses POP to drop a mark, after a tuple that holds itself.
        if (is_early_ && !marks_.empty() && marks_.back() == stack_.size()) {
          marks_.pop_back();
        } else {
          Pop();
        }
        break;
      case kPopMark:
        PopToMark();
        break;
      case kDup:
        Push(Top());
        break;
      case kPut1:
      case kPut4:
        Remember(opcode == kPut1 ? Next<uint8_t>() : Next<uint32_t>());
        break;
      case kMemoize:
        Remember(memo_.size());
        break;
      case kGet1:
      case kGet4:
        Recall(opcode == kGet1 ? Next<uint8_t>() : Next<uint32_t>());
        break;
      default:
        Refuse(fmt::format("{:#04x} is no opcode of its protocol", static_cast<int>(opcode)));
    }
  }

  Pickle& pickle_;
  const ReadableFile* file_;
  Range range_;
  int64_t at_ = 0;
  // True for protocols 0 and 1, whose pickles do not start with a protocol number.
  bool is_early_ = true;
  std::vector<Id> stack_;
  std::vector<Id> marks_;  // The size that the stack had at each open mark.
  std::vector<Id> memo_;
};

Pickle::Pickle(std::string bytes, std::string origin)
    : origin_(std::move(origin)), bytes_(std::move(bytes)) {
  PickleMachine(*this, nullptr, {0, std::ssize(bytes_)}).Run();
}

Pickle::Pickle(const ReadableFile& file, Range range) : origin_(Printable(file.path())) {
  PickleMachine(*this, &file, range).Run();
}

}  // namespace shardkeep
