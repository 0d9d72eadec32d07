#include "convert/model/wrappers.h"

#include <algorithm>
#include <map>
#include <set>
#include <string_view>
#include <utility>
#include <vector>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/model/containers.h"
#include "convert/model/words.h"

namespace shardkeep {
namespace {

bool IsMegatronLayerName(std::string_view name) {
  return (name.starts_with("decoder.layers.") || name.starts_with("encoder.layers.")) &&
         (name.find(".self_attention.linear_") != std::string_view::npos ||
          name.find(".linear_fc") != std::string_view::npos);
}

// Returns whether `name` is something that Megatron's training loop saves beside the model.
bool IsMegatronLoopState(std::string_view name) {
  const std::string_view first = Words(name)[0];
  return first.starts_with("rng_state") || first.starts_with("rerun_state_machine") ||
         first == "opt_param_scheduler" || first == "num_floating_point_operations_so_far" ||
         name.find("._extra_state") != std::string_view::npos;
}

void AddWeight(const Source& source, std::string name, size_t index, ModelWeights& weights) {
  const auto [first, is_new] = weights.tensors.emplace(std::move(name), index);
  if (is_new) return;
  Fail(ErrorKind::kInvalidArgument, {{"To leave the other out", {Set(Option::kExclude)}}},
       "{}: {} and {} are the same weight under different wrappers. The model has room for only "
       "one of them.",
       source.path(), Quoted(source.tensors()[first->second].name),
       Quoted(source.tensors()[index].name));
}

// Returns how many of the prefix's words are not the usual keys of a model.
size_t UnusualWords(std::string_view prefix) {
  const Words words(prefix);
  size_t count = 0;
  for (size_t i = 0; i + 1 < words.size(); ++i) count += IsModelWord(words[i]) ? 0 : 1;
  return count;
}

class WrapperFinder {
 public:
  WrapperFinder(const Source& source, const StateEntries& state, const NameEvidence& evidence)
      : source_(source), state_(state), evidence_(evidence), containers_(source) {
    for (size_t i = 0; i < source.tensors().size(); ++i) {
      const std::string& name = source.tensors()[i].name;
      if (!state.contains(name)) tensors_.push_back({i, WithoutTorchWrappers(name)});
    }
  }

  ModelWeights Run() && {
    std::optional<std::string> wrapper = evidence_.is_expected ? ByExpectedNames() : std::nullopt;
    if (!wrapper) wrapper = OfTrainedModule();
    return Sort(*wrapper);
  }

 private:
  struct Tensor {
    size_t index = 0;
    std::string name;
  };

  bool IsTrainingState() const { return evidence_.is_training_state.value_or(false); }

  // Returns the one of `wrappers` that consists of usual keys such as "model" alone, apart from the
  // prefix that all of them share. Throws Error (kInvalidArgument) unless there is exactly one.
  std::string ChooseModel(const std::vector<std::string>& wrappers) const {
    std::string common = wrappers[0];
    for (const std::string& wrapper : wrappers) {
      while (!wrapper.starts_with(common)) common = Words(common).Before(Words(common).size() - 2);
    }
    std::vector<std::string> usual = wrappers;
    std::erase_if(usual, [&](const std::string& wrapper) {
      return UnusualWords(wrapper.substr(common.size())) > 0;
    });
    if (usual.size() == 1) return usual[0];
    Fail(ErrorKind::kInvalidArgument, {{"To choose it", {Set(Option::kInclude)}}},
         "{}: there are several models, under {}. Only one can be taken.", source_.path(),
         QuotedList(wrappers));
  }

  // Returns the wrapper under which the expected names are found, or nothing if none is found. Each
  // prefix with such names is a model's. A model may be stored with or without its base prefix, so
  // of two prefixes that hold the same tensors, the one that was a state dict wins.
  std::optional<std::string> ByExpectedNames() {
    std::map<std::string, std::vector<size_t>> found;
    for (size_t i = 0; i < tensors_.size(); ++i) {
      const Words words(tensors_[i].name);
      for (size_t start = 0; start < words.size(); ++start) {
        if (evidence_.is_expected(std::string(words.From(start))))
          found[std::string(words.Before(start))].push_back(i);
      }
    }
    if (found.empty()) return std::nullopt;

    std::vector<std::string> models;
    size_t most = 0;
    while (!found.empty()) {
      const auto best = std::ranges::max_element(found, {}, [&](const auto& each) {
        return std::pair(each.second.size(), containers_.IsStateDict(each.first));
      });
      const auto [wrapper, members] = *best;
      most = std::max(most, members.size());
      const bool is_inside = std::ranges::any_of(
          models, [&](const std::string& model) { return wrapper.starts_with(model); });
      // A model may be stored only in part, as when its frozen weights are left out. But names such
      // as "norm.weight" occur in other modules too, so only a matrix or a numbered name shows such
      // a part.
      const auto is_telling = [&](size_t i) {
        return source_.tensors()[tensors_[i].index].shape.size() > 1 ||
               Words(std::string_view(tensors_[i].name).substr(wrapper.size())).HasNumber();
      };
      const bool is_usual = !wrapper.empty() && UnusualWords(wrapper) == 0;
      if (2 * members.size() > most ||
          (!is_inside && (is_usual || std::ranges::any_of(members, is_telling)))) {
        models.push_back(wrapper);
      }
      for (auto& [other, indices] : found)
        std::erase_if(indices, [&](size_t i) { return std::ranges::binary_search(members, i); });
      std::erase_if(found, [](const auto& each) { return each.second.empty(); });
    }
    std::string wrapper = ChooseModel(models);
    for (const std::string& model : models) {
      if (model != wrapper && model.starts_with(wrapper)) inner_copies_.push_back(model);
    }
    return wrapper;
  }

  std::string OfTrainedModule() const {
    std::string wrapper = ByContainers();
    // A LightningModule keeps the model as an attribute, inside its state dict.
    bool is_settled = !wrapper.empty() && wrapper != "state_dict.";
    if (const std::optional<std::string> paired = wrapper.empty() ? ByPairing() : std::nullopt) {
      wrapper = *paired;
      is_settled = true;
    }
    if (wrapper.empty()) {
      Enter("state_dict.", wrapper);
      is_settled |= Enter("model_state_dict.", wrapper) || Enter("app.model.", wrapper);
    }
    // DDP's "module." is around the model itself, whose own names may start with "model.".
    while (Enter("module.", wrapper)) is_settled = true;
    const bool may_be_key = !is_settled && IsTrainingState() && !evidence_.is_renamed &&
                            (wrapper.empty() || evidence_.is_for_transformers);
    if (may_be_key && evidence_.base_prefix.empty() && HoldsAllWeights(wrapper, "model.")) {
      wrapper += "model.";
      while (Enter("module.", wrapper)) {
      }
      is_settled = true;
    }
    return evidence_.is_for_transformers ? InsideTrainedModule(wrapper, is_settled) : wrapper;
  }

  // Returns the wrapper that the recorded containers show, or an empty string. A module's state
  // dict is flat, so the keys of the dicts around it are not part of the model's names.
  std::string ByContainers() const {
    std::map<std::string, size_t> counts;
    for (const Tensor& tensor : tensors_) {
      const std::string& container = containers_.Of(tensor.index);
      if (containers_.IsStateDict(container)) ++counts[container];
    }
    if (2 * counts[""] > tensors_.size()) return "";
    counts.erase("");
    if (counts.empty()) return "";
    std::vector<std::string> wrappers;
    wrappers.reserve(counts.size());
    for (const auto& [wrapper, count] : counts) wrappers.push_back(wrapper);
    return WithoutTorchWrappers(ChooseModel(wrappers));
  }

  // Returns the wrapper that the optimizer shows, if it knows its parameters by name. That is the
  // prefix under which all those names are found.
  std::optional<std::string> ByPairing() const {
    std::set<std::string, std::less<>> parameters;
    for (const auto& [name, entry] : state_) {
      if (entry.kind == StateEntry::Kind::kOfParameter && !ParseDecimal(entry.parameter))
        parameters.insert(WithoutTorchWrappers(entry.parameter));
    }
    std::map<std::string, size_t> counts;
    for (const Tensor& tensor : tensors_) {
      const Words words(tensor.name);
      for (size_t i = 0; i < words.size(); ++i) {
        if (parameters.contains(words.From(i))) ++counts[std::string(words.Before(i))];
      }
    }
    std::vector<std::string> wrappers;
    for (const auto& [wrapper, count] : counts) {
      if (count == parameters.size() && (wrapper.empty() || HoldsAllWeights("", wrapper)))
        wrappers.push_back(wrapper);
    }
    if (wrappers.empty()) return std::nullopt;
    return ChooseModel(wrappers);
  }

  // Returns the prefix of the transformers model inside the trained module at `wrapper`, when there
  // is no list of its names. `is_settled` says that `wrapper` is known to end where that module
  // starts. Throws Error (kInvalidArgument) if it cannot tell whether the next prefix is the
  // model's own.
  std::string InsideTrainedModule(std::string wrapper, bool is_settled) const {
    const std::string& base = evidence_.base_prefix;
    std::optional<std::string> before_base;
    for (std::string prefix = wrapper; !base.empty();) {
      const std::optional<std::string> child = MainChild(prefix);
      if (!child) break;
      if (*child == base + "." && (!evidence_.is_composite || UnusualWords(prefix) == 0 ||
                                   prefix == wrapper || IsLightnings(wrapper))) {
        before_base = prefix;
      }
      if (evidence_.is_composite && !HoldsAllWeights(prefix, *child)) break;
      prefix += *child;
    }
    if (before_base) return *before_base;
    if (const std::optional<std::string> inner = ByModules(wrapper)) return *inner;

    if (HoldsAllWeights(wrapper, "base_model.model.")) return wrapper + "base_model.model.";
    const std::optional<std::string> child = MainChild(wrapper);
    if (!child || !HoldsAllWeights(wrapper, *child) || evidence_.is_renamed) return wrapper;
    if (IsLightnings(wrapper) || (!base.empty() && *child == "model.")) {
      wrapper += *child;
      while (Enter("module.", wrapper)) {
      }
      return wrapper;
    }
    if (!IsTrainingState() || (is_settled && base.empty())) return wrapper;
    const auto rename_to = [&](const std::string& prefix) {
      return Set(Option::kRename, {Printable(wrapper + *child + "=" + prefix)});
    };
    Fail(ErrorKind::kInvalidArgument,
         {{"To give a directory that holds such a model's weights", {Set(Option::kConfig)}},
          {"To take the prefix off", {rename_to(wrapper)}},
          {"To keep it", {rename_to(wrapper + *child)}}},
         "{}: all weights stand under {}, and nothing tells whether {} is a wrapper's prefix or "
         "the model's own.",
         source_.path(), Quoted(wrapper + *child), Quoted(*child));
  }

  // Returns the prefix, at or below `prefix`, whose children include the most of the base model's
  // top-level modules. Returns nothing if too few are found.
  std::optional<std::string> ByModules(std::string prefix) const {
    const std::vector<std::string>& modules = evidence_.base_modules;
    std::optional<std::string> best;
    int64_t most = modules.size() == 1 ? 0 : 1;
    while (true) {
      const int64_t count = std::ranges::count_if(modules, [&](const std::string& module) {
        return std::ranges::any_of(tensors_, [start = prefix + module + "."](const Tensor& each) {
          return each.name.starts_with(start);
        });
      });
      if (count > most) best = prefix;
      most = std::max(most, count);
      const std::optional<std::string> child = MainChild(prefix);
      if (!child || (evidence_.is_composite && !HoldsAllWeights(prefix, *child))) return best;
      prefix += *child;
    }
  }

  // Returns whether `wrapper` holds a LightningModule. That is not a transformers model itself, but
  // has one as an attribute.
  bool IsLightnings(const std::string& wrapper) const {
    return wrapper == "state_dict." && source_.FindObject("pytorch-lightning_version");
  }

  // Returns the child of `prefix` that holds most of its tensors, such as "encoder.", if one does.
  std::optional<std::string> MainChild(const std::string& prefix) const {
    std::map<std::string, size_t> counts;
    for (const Tensor& tensor : tensors_) {
      if (!tensor.name.starts_with(prefix)) continue;
      const size_t dot = tensor.name.find('.', prefix.size());
      if (dot != std::string::npos)
        ++counts[tensor.name.substr(prefix.size(), dot + 1 - prefix.size())];
    }
    if (counts.empty()) return std::nullopt;
    const auto main = std::ranges::max_element(counts, {}, [](const auto& each) {
      return std::pair(each.second, UnusualWords(each.first) == 0);
    });
    if (main->second <= Beside(prefix, main->first).size()) return std::nullopt;
    return main->first;
  }

  // Appends `child` to `wrapper` if most tensors are under it, and returns whether it did.
  bool Enter(const std::string& child, std::string& wrapper) const {
    const std::string prefix = wrapper + child;
    const auto is_inside = [&](const Tensor& tensor) { return tensor.name.starts_with(prefix); };
    const auto count = std::ranges::count_if(tensors_, is_inside);
    if (count == 0 || count <= std::ssize(Beside(wrapper, child))) return false;
    wrapper = prefix;
    return true;
  }

  bool HoldsAllWeights(const std::string& wrapper, const std::string& child) const {
    const std::string prefix = wrapper + child;
    return std::ranges::any_of(tensors_,
                               [&](const Tensor& each) { return each.name.starts_with(prefix); }) &&
           std::ranges::none_of(Beside(wrapper, child),
                                [&](const Tensor* each) { return IsTrainedWeight(*each); });
  }

  // Returns the tensors under `wrapper` that are outside its `child`, apart from second copies of
  // those inside it, such as a moving average.
  std::vector<const Tensor*> Beside(const std::string& wrapper, const std::string& child) const {
    const std::string prefix = wrapper + child;
    std::set<std::string_view> inside;
    std::vector<const Tensor*> beside;
    for (const Tensor& tensor : tensors_) {
      if (tensor.name.starts_with(prefix)) {
        inside.insert(WithoutUsualWrappers(std::string_view(tensor.name).substr(prefix.size())));
      } else if (tensor.name.starts_with(wrapper)) {
        beside.push_back(&tensor);
      }
    }
    // An encoder and its decoder have similar names too. So copies are looked for only if `child`
    // is a usual key for a model.
    if (UnusualWords(child) > 0) return beside;
    std::map<std::string_view, size_t> shared;
    const auto copy_of = [&](const Tensor* tensor) -> std::optional<std::string_view> {
      const Words words(std::string_view(tensor->name).substr(wrapper.size()));
      for (size_t i = 1; i < words.size(); ++i) {
        if (inside.contains(words.From(i))) return words[0];
      }
      return std::nullopt;
    };
    for (const Tensor* tensor : beside) {
      if (const auto copy = copy_of(tensor)) ++shared[*copy];
    }
    std::erase_if(beside, [&](const Tensor* tensor) {
      const std::optional<std::string_view> copy = copy_of(tensor);
      return copy && 2 * shared.at(*copy) > inside.size();
    });
    return beside;
  }

  // Returns whether `tensor` looks like a weight that was trained. The class weights of a loss
  // function are not trained, and neither is a counter.
  bool IsTrainedWeight(const Tensor& tensor) const {
    const TensorInfo& info = source_.tensors()[tensor.index];
    const Words words(tensor.name);
    const auto is_loss = [](std::string_view word) {
      return word == "criterion" || word.starts_with("loss") || word.ends_with("_loss");
    };
    // Outside a module's state dict, a vector may as well be a statistic of the training loop.
    const std::string& container = containers_.Of(tensor.index);
    const bool is_in_module = !container.empty() && containers_.IsStateDict(container);
    return IsFloat(info.dtype) && words.Find(is_loss) == words.size() &&
           (is_in_module || info.shape.size() > 1 || tensor.name.ends_with("weight") ||
            tensor.name.ends_with("bias"));
  }

  ModelWeights Sort(const std::string& wrapper) const {
    ModelWeights weights{wrapper};
    std::set<std::string> of_model;
    for (const Tensor& tensor : tensors_) {
      const auto holds = [&](const std::string& prefix) { return tensor.name.starts_with(prefix); };
      if (!holds(wrapper) || std::ranges::any_of(inner_copies_, holds)) continue;
      AddWeight(source_, tensor.name.substr(wrapper.size()), tensor.index, weights);
      of_model.insert(containers_.Of(tensor.index));
    }
    const bool is_called_model = std::ranges::any_of(of_model, [](const std::string& container) {
      const Words words(container);
      return words.size() == 1 || IsModelWord(words[words.size() - 2]);
    });
    std::set<size_t> placed;
    for (const auto& [name, index] : weights.tensors) placed.insert(index);
    for (const Tensor& tensor : tensors_) {
      if (placed.contains(tensor.index)) continue;
      // If a checkpoint keeps the model in a dict with a key such as "model", weights in its other
      // dicts do not count as trained with it.
      const bool is_stray = (of_model.contains(containers_.Of(tensor.index)) || !is_called_model) &&
                            IsTrainedWeight(tensor) && !IsCopy(tensor, weights);
      (is_stray ? weights.strays : weights.others).push_back(tensor.index);
    }
    return weights;
  }

  bool IsCopy(const Tensor& tensor, const ModelWeights& weights) const {
    const Words words(tensor.name);
    for (size_t i = 1; i < words.size(); ++i) {
      const auto found = weights.tensors.find(std::string(words.From(i)));
      if (found != weights.tensors.end() &&
          source_.tensors()[found->second].shape == source_.tensors()[tensor.index].shape) {
        return true;
      }
    }
    return false;
  }

  const Source& source_;
  const StateEntries& state_;
  const NameEvidence& evidence_;
  Containers containers_;
  std::vector<Tensor> tensors_;            // All tensors that are not optimizer state.
  std::vector<std::string> inner_copies_;  // The prefixes of other models inside the wrapper.
};

}  // namespace

std::optional<std::string> FindMegatronWrapper(const Source& source, const StateEntries& state) {
  std::optional<std::string> of_state;
  for (const TensorInfo& tensor : source.tensors()) {
    const auto entry = state.find(tensor.name);
    const std::string& name = entry == state.end() ? tensor.name : entry->second.parameter;
    const std::string_view bare = WithoutUsualWrappers(name);
    if (!IsMegatronLayerName(bare) &&
        (bare != "embedding.word_embeddings.weight" || !source.FindObject("args"))) {
      continue;
    }
    of_state = name.substr(0, name.size() - bare.size());
    if (entry == state.end()) break;
  }
  return of_state;
}

ModelWeights SortMegatronWeights(const Source& source, const StateEntries& state,
                                 const std::string& wrapper) {
  ModelWeights weights{wrapper};
  for (size_t i = 0; i < source.tensors().size(); ++i) {
    const std::string& name = source.tensors()[i].name;
    if (state.contains(name)) continue;
    if (IsMegatronLoopState(name)) {
      weights.others.push_back(i);
    } else {
      // A tensor outside the wrapper keeps its whole name, so that a translation refuses it unless
      // a rule covers it.
      AddWeight(source, name.substr(name.starts_with(wrapper) ? wrapper.size() : 0), i, weights);
    }
  }
  return weights;
}

ModelWeights SortWeights(const Source& source, const StateEntries& state,
                         const NameEvidence& evidence) {
  return WrapperFinder(source, state, evidence).Run();
}

}  // namespace shardkeep
