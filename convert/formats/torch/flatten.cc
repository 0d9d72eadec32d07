#include "convert/formats/torch/flatten.h"

#include <algorithm>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/model/limits.h"
#include "convert/formats/torch/apex.h"

namespace shardkeep {
namespace {

using enum Value::Kind;

bool HoldsTensors(const Value& value) {
  return AnyPart(value, [](const Value& part) { return HasTag(part, kReferenceTag); });
}

bool IsPlainKey(const Value& key) { return key.kind() == kString || key.kind() == kInt; }

// Returns whether `value`, which holds no tensors, is split into several objects. A large table,
// such as a vocabulary, is of more use in one piece.
bool IsTakenApart(const Value& value) {
  if (value.kind() == kList)
    return std::ranges::any_of(value.items(), IsTakenApart) &&
           value.items().size() <= kMostEntriesTakenApart;
  if (value.kind() != kDict || value.entries().size() > kMostEntriesTakenApart) return false;
  std::set<std::string> names;
  return !value.entries().empty() && std::ranges::all_of(value.entries(), [&](const auto& entry) {
    return IsPlainKey(entry.first) && names.insert(ChildName(nullptr, entry.first)).second;
  });
}

// If `module` is a pickled torch.nn.Module, adds to `state` what its `state_dict()` would give, and
// returns true.
bool AddModuleState(const Value& module, const std::string& prefix, Value::Entries& state) {
  const auto table = [&](std::string_view name) {
    const Value* field = IsInstance(module) ? FindField(module, name) : nullptr;
    return field != nullptr && field->kind() == kDict ? field : nullptr;
  };
  if (table("_parameters") == nullptr || table("_buffers") == nullptr ||
      table("_modules") == nullptr)
    return false;
  const Value* transient = FindField(module, "_non_persistent_buffers_set");
  for (const char* kind : {"_parameters", "_buffers", "_modules"}) {
    for (const auto& entry : table(kind)->entries()) {
      const std::string name = prefix + StringOf(&entry.first).value_or("");
      if (entry.second.kind() == kNull || AddModuleState(entry.second, name + ".", state)) continue;
      if (transient != nullptr &&
          AnyPart(*transient, [&](const Value& part) { return part == entry.first; }))
        continue;
      state.emplace_back(name, entry.second);
    }
  }
  return true;
}

// Returns the data of a tagged `value` without its class.
Value Opened(const Value& value) {
  Value::Entries state;
  if (AddModuleState(value, "", state)) return Value::Dict(std::move(state));
  if (!IsInstance(value)) return value.content();
  Value::Entries parts = value.content().entries();
  std::erase_if(parts, [](const auto& part) {
    return IsSequence(part.second) && part.second.items().empty();
  });
  // A dict's subclass may keep its entries as attributes too.
  if (const Value* entries = FindField(value.content(), "entries");
      entries != nullptr && HoldsTensors(*entries))
    return *entries;
  return parts.size() == 1 ? parts[0].second : Value::Dict(std::move(parts));
}

class Flattener {
 public:
  Flattener(Assembly& assembly, const TorchFile& file, const std::set<std::string>& whole)
      : assembly_(assembly), file_(file), whole_(whole) {}

  // Adds `value` under the name `*prefix`, and returns its nesting. `prefix` is null for the root.
  Nesting Add(const std::string* prefix, const Value& value) {
    const std::string name = prefix != nullptr ? *prefix : std::string(kRootName);
    Spend(name);
    if (const std::optional<size_t> number = ReferenceOf(&value)) {
      const TorchFile::Tensor& tensor = file_.tensors.at(*number);
      tensor.problem.empty() ? assembly_.AddTensor(name, tensor.array)
                             : assembly_.LeaveOut(name, tensor.problem);
      return {};
    }
    const bool is_root_dict = prefix == nullptr && value.kind() == kDict;
    if (!is_root_dict && whole_.contains(name)) {
      assembly_.AddObject(name, WithTensorsInline(value, file_, assembly_.files()));
      return {};
    }
    if (!is_root_dict && !IsTakenApart(value) && !HoldsTensors(value)) {
      assembly_.AddObject(name, value);
      return {};
    }
    if (value.kind() == kTagged) {
      opened_.push_back(value.tag());
      return Add(prefix, Opened(value));
    }
    if (value.kind() == kDict &&
        AddApexState(assembly_, prefix != nullptr ? name : "", value, file_))
      return {Nesting::Kind::kDict};
    return AddParts(prefix, value);
  }

  void NoteOpened() {
    if (opened_.empty()) return;
    std::ranges::sort(opened_);
    opened_.erase(std::ranges::unique(opened_).begin(), opened_.end());
    assembly_.context().Note(fmt::format(
        "{}: objects of these classes hold tensors, so they are read as plain dicts: {}",
        file_.path, QuotedList(opened_)));
  }

 private:
  // Throws Error if `name`, or all names so far together, are too long. A small file can have huge
  // names, since a long key is repeated in the name of everything below it.
  void Spend(const std::string& name) {
    name_bytes_ += std::ssize(name);
    if (name.size() <= kMaxNameBytes && name_bytes_ <= 256 * kMiB) return;
    Fail(ErrorKind::kUnsupported,
         "{}: its names, such as {}, are too long. Save it again with shorter keys.", file_.path,
         Quoted(name.substr(0, 60)));
  }

  Nesting AddParts(const std::string* prefix, const Value& value) {
    using Kind = Nesting::Kind;
    Nesting nesting{value.kind() == kDict   ? Kind::kDict
                    : value.kind() == kList ? Kind::kList
                                            : Kind::kTuple};
    const auto add = [&](Value key, const Value& item) {
      const std::string name = ChildName(prefix, key);
      nesting.children.push_back(Add(&name, item));
      nesting.children.back().key = std::move(key);
    };
    if (value.kind() != kDict) {
      for (size_t i = 0; i < value.items().size(); ++i) add(i, value.items()[i]);
      return nesting;
    }
    const auto versions = file_.module_versions.find(prefix != nullptr ? *prefix : "");
    if (versions != file_.module_versions.end()) nesting.module_versions = versions->second;
    for (const auto& [key, item] : value.entries()) {
      const bool is_global = HasTag(key, kGlobalTag) && key.content().kind() == kString;
      add(IsPlainKey(key) ? key
          : is_global     ? key.content()
                          : Value(FormatValue(key, kMaxNameBytes)),
          item);
    }
    return nesting;
  }

  Assembly& assembly_;
  const TorchFile& file_;
  const std::set<std::string>& whole_;
  std::vector<std::string> opened_;
  int64_t name_bytes_ = 0;
};

}  // namespace

Nesting AddState(Assembly& assembly, const std::string& name, const Value& value,
                 const TorchFile& file, const std::set<std::string>& whole) {
  Flattener flattener(assembly, file, whole);
  Nesting nesting = flattener.Add(name.empty() ? nullptr : &name, value);
  flattener.NoteOpened();
  return nesting;
}

}  // namespace shardkeep
