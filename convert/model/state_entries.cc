#include "convert/model/state_entries.h"

#include <algorithm>
#include <optional>
#include <set>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "ckpt/base/text.h"
#include "convert/model/containers.h"
#include "convert/model/words.h"

namespace shardkeep {
namespace {

bool IsOptimizerWord(std::string_view word) {
  return word.starts_with("opt") &&
         IsAmong(word,
                 {"optimizer", "optimizers", "optimizer_states", "optimizer_state",
                  "optimizer_state_dict", "optim", "optim_state", "optim_state_dict", "opt_state"});
}

// Returns whether `word` is the key of a moment. Nothing but an optimizer is known to use these
// keys.
bool IsMomentKey(std::string_view word) {
  return IsAmong(word, {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg",
                        "exp_inf", "exp_avg_sq_row", "exp_avg_sq_col"});
}

bool IsStateKey(std::string_view word) {
  return IsMomentKey(word) || IsMasterWord(word) || IsRemainderWord(word) ||
         IsAmong(word, {"step", "sum", "mu", "nu", "eta", "ax", "acc_delta", "prev", "step_size",
                        "mu_product", "grad_avg", "row_var", "col_var", "variance"});
}

// Finds the weight that a piece of optimizer state belongs to.
class Partners {
 public:
  explicit Partners(const Source& source) : source_(source) {
    names_.reserve(source.tensors().size());
    for (const TensorInfo& tensor : source.tensors()) {
      const Words words(names_.emplace_back(WithoutTorchWrappers(tensor.name)));
      for (size_t i = 0; i < words.size(); ++i)
        by_ending_.emplace(words.From(i), names_.size() - 1);
    }
  }

  // Returns whether a tensor other than `state` has the shape of `state`, and the name `parameter`
  // under a usual wrapper such as "model.". With `under_any_wrapper`, any prefix will do, unless
  // the name is a single word such as "weight", in which too many names end.
  bool Has(std::string_view parameter, const TensorInfo& state, bool under_any_wrapper) const {
    const std::string plain = WithoutTorchWrappers(parameter);
    const std::string_view name = WithoutUsualWrappers(plain);
    under_any_wrapper = under_any_wrapper && name.find('.') != std::string_view::npos;
    const auto [begin, end] = by_ending_.equal_range(name);
    return std::any_of(begin, end, [&](const auto& entry) {
      const TensorInfo& other = source_.tensors()[entry.second];
      return &other != &state && other.shape == state.shape &&
             (under_any_wrapper || WithoutUsualWrappers(names_[entry.second]) == name);
    });
  }

  bool AnyEndsIn(std::string_view parameter) const {
    const std::string plain = WithoutTorchWrappers(parameter);
    return by_ending_.contains(WithoutUsualWrappers(plain));
  }

 private:
  const Source& source_;
  std::vector<std::string> names_;
  std::unordered_multimap<std::string_view, size_t> by_ending_;
};

class StateFinder {
 public:
  explicit StateFinder(const Source& source) : source_(source) {}

  StateEntries Run() && {
    for (const ObjectInfo& object : source_.objects()) {
      if (!IsFileObject(object)) FindRootOfObject(Words(object.name));
    }
    for (const TensorInfo& tensor : source_.tensors()) FindRootOfTensor(tensor);
    FindRootsThatStandAlone();

    for (const TensorInfo& tensor : source_.tensors()) Add(tensor.name, true);
    for (const std::string& name : source_.contents().left_out) Add(name, true);
    for (const ObjectInfo& object : source_.objects()) {
      if (!IsFileObject(object)) Add(object.name, false);
    }
    SpareWeightsUnderRoots();
    return std::move(entries_);
  }

 private:
  using Kind = StateEntry::Kind;
  using Prefixes = std::set<std::string, std::less<>>;

  const Partners& partners() { return partners_ ? *partners_ : partners_.emplace(source_); }

  // Records that the words before `section` are the root of a PyTorch optimizer's state dict.
  void AddTorchRoot(const Words& words, size_t section) {
    torch_roots_.emplace(words.Before(section));
    if (const size_t word = words.Find(IsOptimizerWord); word < section)
      owned_.emplace(words.Before(word + 1));
  }

  bool IsContainer(std::string_view object) const {
    return !source_.objects()[source_.ObjectIndex(object)].is_bytes &&
           source_.ReadObject(object).kind() != Value::Kind::kString;
  }

  void FindRootOfObject(const Words& words) {
    if (const size_t groups = words.Find("param_groups"); groups < words.size()) {
      AddTorchRoot(words, groups);
    } else if (words.size() > 1 && IsOptimizerWord(words[0]) && words.back() != "_extra_state") {
      // A module's state dict holds no plain values, so this prefix is not a module that happens to
      // be called "optimizer".
      owned_.emplace(words.Before(1));
    } else if (words.size() == 1 && IsOptimizerWord(words[0]) && IsContainer(words[0])) {
      // Megatron keeps the optimizer's small values in one object, and its tensors under that name.
      owned_.emplace(std::string(words[0]) + ".");
    }
  }

  void FindRootOfTensor(const TensorInfo& tensor) {
    const Words words(tensor.name);
    const size_t size = words.size();
    const size_t word = words.Find(IsOptimizerWord);
    const size_t state = words.Find("state");
    const bool is_owned = word + 1 < size && owned_.contains(words.Before(word + 1));
    if (state + 2 < size && torch_roots_.contains(words.Before(state))) return;
    if (state + 2 < size && IsInStateSection(words, state, tensor)) {
      AddTorchRoot(words, state);
    } else if (is_owned) {
      return;
    } else if (word + 1 < size) {
      const bool is_state = IsBucket(words, word) || Pairs(words, word + 1, tensor);
      (is_state ? owned_ : doubtful_).emplace(words.Before(word + 1));
    } else {
      AddIfMoment(words, tensor);
    }
  }

  bool IsInStateSection(const Words& words, size_t state, const TensorInfo& tensor) {
    const bool is_numbered = state + 3 == words.size() && ParseDecimal(words[state + 1]);
    return is_numbered ? IsStateKey(words.back()) : Pairs(words, state + 1, tensor);
  }

  // Returns whether the name is that of a flat bucket of Megatron's distributed optimizer, which
  // pairs with no weight. `word` is the index of the word that names the optimizer.
  static bool IsBucket(const Words& words, size_t word) {
    return words.From(word + 1).starts_with("distributed.dp_group_idx_");
  }

  // Returns whether the words from `first` on are a key and a weight's name, in either order.
  bool Pairs(const Words& words, size_t first, const TensorInfo& tensor) {
    const size_t last = words.size() - 1;
    while (first < last && ParseDecimal(words[first]) && IsStateKey(words[first + 1])) ++first;
    if (first >= last) return false;
    if (IsStateKey(words[last]) && partners().Has(words.Between(first, last), tensor, true))
      return true;
    if (!IsStateKey(words[first])) return false;
    // The weight may have been filtered out, but Adam's two moments still pair with each other.
    return partners().Has(words.From(first + 1), tensor, true) ||
           (words[first] == "exp_avg" &&
            source_.FindTensor(std::string(words.Before(first)) + "exp_avg_sq." +
                               std::string(words.From(first + 1))));
  }

  // Records `tensor` as optimizer state if it is named like "exp_avg.<weight>" under any root, or
  // like "<weight>.exp_avg", and that weight exists.
  void AddIfMoment(const Words& words, const TensorInfo& tensor) {
    const size_t key = words.Find(IsMomentKey);
    if (key == words.size() || words.size() == 1) return;
    const bool is_last = key + 1 == words.size();
    const std::string_view parameter = is_last ? words.Between(0, key) : words.From(key + 1);
    if (!partners().Has(parameter, tensor, false)) return;
    entries_[tensor.name] = {Kind::kOfParameter, std::string(is_last ? "" : words.Before(key)),
                             std::string(parameter), std::string(words[key])};
  }

  // Decides about the prefixes in `doubtful_`, which have an optimizer's name but pair with no
  // weight. They count as an optimizer's if they were containers of their own, or if all tensors
  // are named like state, so that there are no weights to pair with.
  void FindRootsThatStandAlone() {
    std::erase_if(doubtful_, [&](const std::string& root) { return owned_.contains(root); });
    if (doubtful_.empty()) return;
    const bool has_only_state = std::ranges::all_of(source_.tensors(), [](const TensorInfo& each) {
      const Words words(each.name);
      const size_t key = words.Find(IsStateKey);
      return words.Find(IsOptimizerWord) < key && key < words.size();
    });
    const Containers containers(source_);
    for (const std::string& root : doubtful_) {
      if (has_only_state || containers.Has(root)) owned_.insert(root);
    }
  }

  void Add(const std::string& name, bool is_tensor) {
    const Words words(name);
    for (size_t i = 0; i < words.size(); ++i) {
      if (!IsAmong(words[i], {"state", "param_groups"}) || !torch_roots_.contains(words.Before(i)))
        continue;
      entries_[name] = Parse(words, i, is_tensor);
      return;
    }
    const size_t word = words.Find(IsOptimizerWord);
    if (word + 1 < words.size() && owned_.contains(words.Before(word + 1))) {
      entries_[name] = Parse(words, word + 1, is_tensor);
    } else if (words.size() == 1 && word == 0 && !source_.FindTensor(name)) {
      // The whole optimizer is stored as one object.
      entries_[name] = {Kind::kOfOptimizer, name + "."};
    }
  }

  // Returns the entry for a name whose words before `first` are the optimizer's root.
  StateEntry Parse(const Words& words, size_t first, bool is_tensor) {
    const std::string root(words.Before(first));
    const size_t last = words.size() - 1;
    const auto of_parameter = [&](std::string_view parameter, std::string_view key) {
      return StateEntry{Kind::kOfParameter, root, std::string(parameter), std::string(key)};
    };
    if (words[first] == "param_groups")
      return {Kind::kOfGroups, root, "", std::string(words.From(first + 1))};
    const bool is_in_state = words[first] == "state" && first < last;
    if (is_in_state) ++first;
    if (first == last || (!is_in_state && (!is_tensor || IsBucket(words, first - 1))))
      return {Kind::kOfOptimizer, root, "", std::string(words.From(first))};

    const bool has_key_first =
        IsStateKey(words[first]) && IsStateKey(words[last])
            ? !is_in_state || !partners().AnyEndsIn(words.Between(first, last))
            : IsStateKey(words[first]) || (!is_in_state && !IsStateKey(words[last]));
    if (has_key_first) return of_parameter(words.From(first + 1), words[first]);
    // An optimizer may keep containers for a parameter, such as the codes and scales of a moment.
    size_t key = last;
    for (size_t i = last - 1; i > first; --i) {
      if (IsMomentKey(words[i]) && !IsStateKey(words[last])) key = i;
    }
    return of_parameter(words.Between(first, key), words.From(key));
  }

  // Removes from the entries each tensor that has optimizer state itself, and so is a weight. That
  // happens if a bare model has a module with a name like "optimizer".
  void SpareWeightsUnderRoots() {
    std::vector<std::string> weights;
    for (const auto& [name, entry] : entries_) {
      if (entries_.contains(entry.parameter) && source_.FindTensor(entry.parameter))
        weights.push_back(entry.parameter);
    }
    for (const std::string& name : weights) entries_.erase(name);
  }

  const Source& source_;
  std::optional<Partners> partners_;
  Prefixes torch_roots_;  // Prefixes whose "state" and "param_groups" belong to an optimizer.
  Prefixes owned_;        // Prefixes under which everything belongs to an optimizer.
  Prefixes doubtful_;     // Prefixes that have an optimizer's name, but no other evidence so far.
  StateEntries entries_;
};

}  // namespace

bool HasMomentKey(std::string_view name) {
  const Words words(name);
  return words.Find(IsMomentKey) < words.size();
}

StateEntries FindStateEntries(const Source& source) { return StateFinder(source).Run(); }

}  // namespace shardkeep
