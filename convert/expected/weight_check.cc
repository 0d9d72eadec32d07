#include "convert/expected/weight_check.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include <fmt/core.h>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/expected/common_checks.h"
#include "convert/expected/module_names.h"
#include "convert/expected/rule_weights.h"
#include "convert/expected/vocabulary_rows.h"
#include "convert/model/quantization.h"
#include "convert/model/small_reads.h"
#include "convert/model/words.h"

namespace shardkeep {
namespace {

// Returns whether `tensor` is a causal mask or holds rotary frequencies. Older versions of
// transformers saved those, and newer ones compute them.
bool IsComputedBuffer(const TensorInfo& tensor) {
  const Dims& shape = tensor.shape;
  return tensor.name.ends_with("inv_freq") ||
         (shape.size() == 4 && shape[0] == 1 && shape[1] == 1 && shape[2] == shape[3] &&
          (tensor.name.ends_with(".bias") || tensor.name.ends_with("causal_mask")));
}

bool SaysQuantized(const FoundModel& model) {
  return model.config.is_quantized || model.config.Find("quantization") != nullptr ||
         model.weights->FindObject("files/quantize_config.json") ||
         model.weights->FindObject("files/hf_quant_config.json");
}

// Compares a model with one list of weights.
class ListCheck {
 public:
  ListCheck(const FoundModel& model, const WeightList& list, const LibraryNames& library,
            const std::vector<QuantizedWeight>& quantized)
      : model_(model), list_(list), library_(library), actual_(model.weights->tensors()) {
    // If the list is quantized too, it has the same codes and scales as the model. Otherwise each
    // quantized weight is compared with it as one plain weight.
    const auto has_codes = [&](const TensorInfo& weight) {
      return library.Bare(weight.name) ==
             library.Bare(actual_[quantized[0].auxiliaries.at(0)].name);
    };
    if (!quantized.empty() &&
        (quantized[0].auxiliaries.empty() || std::ranges::none_of(list.weights, has_codes))) {
      CountAsPlain(quantized);
    }
    for (const TensorInfo& weight : actual_) {
      by_bare_name_.emplace(library.Bare(weight.name), &weight);
      by_bare_name_.emplace(library.Bare(ModuleNameOf(weight.name, library)), &weight);
    }
  }

  WeightCheck Run() && {
    const WeightPairs pairs = PairWeights(actual_, list_.weights, library_);
    std::vector<std::string> missing;
    for (const ModuleWeight& weight : pairs.only_b) {
      for (const ModuleWeight::Part& part : weight.parts) {
        const TensorInfo& expected = list_.weights[part.tensor];
        if (!MayBeMissing(expected)) missing.push_back(expected.name);
      }
    }
    std::vector<std::string> surplus;
    for (const ModuleWeight& weight : pairs.only_a) {
      const TensorInfo& tensor = actual_[weight.parts[0].tensor];
      if (IsTolerated(tensor, weight.name)) continue;
      if (IsSecondName(tensor, pairs)) {
        result_.copies.push_back(tensor.name);
      } else {
        surplus.push_back(StoredName(tensor));
      }
    }
    Report(std::move(missing), std::move(surplus));
    CheckShapes(pairs);
    return std::move(result_);
  }

 private:
  void CountAsPlain(const std::vector<QuantizedWeight>& quantized) {
    std::set<std::string> scales;
    for (const QuantizedWeight& weight : quantized) {
      for (const size_t auxiliary : weight.auxiliaries) scales.insert(actual_[auxiliary].name);
      actual_[weight.codes].name = weight.name;
      coded_.insert(weight.name);
    }
    std::erase_if(actual_, [&](const TensorInfo& each) { return scales.contains(each.name); });
  }

  std::string StoredName(const TensorInfo& tensor) const {
    const auto found = model_.stored_names.find(tensor.name);
    return found != model_.stored_names.end() ? found->second : model_.wrapper + tensor.name;
  }

  bool MayBeMissing(const TensorInfo& weight) {
    if (list_.optional.contains(weight.name) || HasTiedPartner(weight)) return true;
    if (IsComputedBuffer(weight) && !weight.name.ends_with("inv_freq")) return true;
    // Newer versions of transformers save one copy of the rotary frequencies, where older ones
    // saved one for each layer.
    const auto is_frequency = [](const TensorInfo& each) {
      return each.name.ends_with("inv_freq");
    };
    if (is_frequency(weight) && std::ranges::any_of(actual_, is_frequency)) return true;
    // A pattern for ignored tensors may match real weights too. So it excuses a missing weight only
    // if the model has nothing at all that matches it.
    for (const NamePattern& pattern : library_.ignored) {
      if (pattern.Search(weight.name) && !HasMatch(pattern)) return true;
    }
    // The reference may have the head of a different class than the one that the configuration
    // names.
    if (IsOfAnotherHead(ModuleNameOf(weight.name, library_), library_) &&
        !HasModuleOf(actual_, weight))
      return true;
    // Published encoders keep the heads of their pre-training, which these classes do not have.
    static const NamePattern kClasses(
        "(ForMaskedLM|ForCausalLM|LMHeadModel|ForTokenClassification|ForQuestionAnswering)$");
    static const NamePattern kHeads(R"((^|\.)(pooler|seq_relationship|sop_classifier)\.)");
    return kClasses.Search(ArchitectureOf(model_.config)) && kHeads.Search(weight.name) &&
           !HasMatch(kHeads);
  }

  // Returns whether `weights` has any in the same top-level module as `weight`.
  bool HasModuleOf(const std::vector<TensorInfo>& weights, const TensorInfo& weight) const {
    const auto module_of = [&](const TensorInfo& each) {
      return std::string(Words(library_.Bare(ModuleNameOf(each.name, library_)))[0]);
    };
    return std::ranges::find(weights, module_of(weight), module_of) != weights.end();
  }

  bool HasMatch(const NamePattern& pattern) {
    const auto [known, is_new] = has_match_.emplace(&pattern, false);
    if (is_new) {
      known->second = std::ranges::any_of(
          actual_, [&](const TensorInfo& each) { return pattern.Search(each.name).has_value(); });
    }
    return known->second;
  }

  // Returns the other names that transformers ties to `name`, without the base prefix.
  std::vector<std::string> TiedWith(const std::string& name) const {
    const std::string own(library_.Bare(ModuleNameOf(name, library_)));
    const auto tie = library_.tied.find(own);
    const std::string& original = tie != library_.tied.end() ? tie->second : own;
    std::vector<std::string> names = {original};
    for (const auto& [copy, other] : library_.tied) {
      if (other == original) names.push_back(copy);
    }
    std::erase(names, own);
    return names;
  }

  // Returns whether transformers will fill in the missing `weight` from a tied one that the model
  // has.
  bool HasTiedPartner(const TensorInfo& weight) const {
    if (!library_.ties_weights) return false;
    if (MatchesAny(library_.tied_patterns, weight.name)) return true;
    std::vector<std::string> partners = TiedWith(weight.name);
    const auto is_like_it = [&](const TensorInfo& other) {
      const Source& values = *list_.values;
      return AreSameTensor(values, values.TensorIndex(weight.name), values.TensorIndex(other.name));
    };
    if (library_.tied.empty() && list_.values && HasRowForEachToken(weight)) {
      for (const TensorInfo& other : list_.weights) {
        if (&other != &weight && is_like_it(other))
          partners.emplace_back(library_.Bare(other.name));
      }
    }
    // transformers unties weights whose values differ, whatever the configuration says. So a
    // partner counts only if the reference, where it has values, holds the same for both.
    return std::ranges::any_of(partners, [&](const std::string& partner) {
      const auto bare = [&](const TensorInfo& each) { return library_.Bare(each.name); };
      auto listed = std::ranges::find(list_.weights, partner, bare);
      // If the reference does not store the partner, the original that it is tied to stands in for
      // it.
      if (listed == list_.weights.end() && library_.tied.contains(partner))
        listed = std::ranges::find(list_.weights, library_.tied.at(partner), bare);
      return by_bare_name_.contains(partner) &&
             (!list_.values || listed == list_.weights.end() || is_like_it(*listed));
    });
  }

  bool HasRowForEachToken(const TensorInfo& weight) const {
    return !weight.shape.empty() && ElementCount(weight.shape) > 1 &&
           (weight.shape[0] == ConfiguredVocabulary(model_.config) ||
            weight.shape[0] == EmbeddingRows(list_.weights, library_));
  }

  // Returns whether transformers would accept or ignore `weight`, which the list does not have.
  bool IsTolerated(const TensorInfo& weight, const std::string& module_name) {
    if (IsComputedBuffer(weight) || MatchesAny(library_.ignored, weight.name) ||
        MatchesAny(library_.unsaved, weight.name) ||
        MatchesAny(library_.tied_patterns, module_name)) {
      return true;
    }
    // Quantization schemes add scales for activations and caches.
    if (!coded_.empty() && Words(weight.name).back().find("scale") != std::string_view::npos)
      return true;
    // A published model may lack a module of its class, such as a new head or an unused pooler.
    const std::string_view module = Words(library_.Bare(module_name))[0];
    if (list_.values && TiedWith(weight.name).empty() &&
        (library_.IsInHead(module_name) || std::ranges::count(library_.modules, module) > 0) &&
        !HasModuleOf(list_.weights, weight)) {
      result_.unchecked = fmt::format("the weights under {} were not checked", Quoted(module));
      return true;
    }
    if (!list_.has_head) return !IsInListedModule(weight.name);
    return std::ranges::any_of(TiedWith(weight.name), [&](const std::string& partner) {
      const auto found = by_bare_name_.find(partner);
      return found != by_bare_name_.end() && found->second->shape == weight.shape;
    });
  }

  bool IsInListedModule(const std::string& name) const {
    const std::string_view module = Words(library_.Bare(name))[0];
    return library_.Bare(name) != name ||
           std::ranges::any_of(list_.weights, [&](const TensorInfo& each) {
             return Words(library_.Bare(each.name))[0] == module;
           });
  }

  // Returns whether `weight`, which the list does not have, is a copy of a listed one that has a
  // row for each token. Where transformers' ties are not known, such a copy is taken for a tied
  // head.
  bool IsSecondName(const TensorInfo& weight, const WeightPairs& pairs) const {
    const Source& source = *model_.weights;
    const std::optional<size_t> index = source.FindTensor(weight.name);
    if (!index || !list_.values || !library_.tied.empty() || !HasRowForEachToken(weight) ||
        Words(weight.name).HasNumber()) {
      return false;
    }
    return std::ranges::any_of(pairs.both, [&](const auto& pair) {
      const auto other = source.FindTensor(actual_[pair.first.parts[0].tensor].name);
      return other && AreSameTensor(source, *index, *other);
    });
  }

  void Report(std::vector<std::string> missing, std::vector<std::string> surplus) {
    for (std::vector<std::string>* names : {&missing, &surplus}) {
      std::ranges::sort(*names, NaturalLess);
      names->erase(std::ranges::unique(*names).begin(), names->end());
    }
    if (!missing.empty()) {
      result_.flaws.push_back({.name = missing[0],
                               .problem = fmt::format("by {}, {} missing: {}", list_.origin,
                                                      Counted(std::ssize(missing), "weight") +
                                                          (missing.size() == 1 ? " is" : " are"),
                                                      QuotedList(missing)),
                               .is_absence = true});
    }
    if (surplus.empty()) return;
    // If weights are missing too, the surplus ones may be misnamed, and leaving them out would only
    // hide that.
    const Remedy remedy = missing.empty()
                              ? Remedy{"To leave those out, if they are no part of the model",
                                       {Set(Option::kExclude)}}
                              : Remedy{"To correct their names, if those are the missing weights",
                                       {Set(Option::kRename)}};
    result_.flaws.push_back({.name = surplus[0],
                             .problem = fmt::format("by {}, the model has no place for {}",
                                                    list_.origin, QuotedList(surplus)),
                             .remedies = {remedy}});
  }

  void CheckShapes(const WeightPairs& pairs) {
    if (!list_.has_shapes) return;
    const std::optional<int64_t> listed_rows = EmbeddingRows(list_.weights, library_);
    const std::optional<int64_t> rows = VocabularyRows(model_, &list_);
    const bool is_resized = list_.values && listed_rows && rows && rows != listed_rows;
    std::vector<std::string> names;
    std::string first;
    for (const auto& [weight, expected] : pairs.both) {
      const TensorInfo& stored = actual_[weight.parts[0].tensor];
      const TensorInfo& listed = list_.weights[expected.parts[0].tensor];
      std::vector<Dims> shapes = {expected.shape};
      if (is_resized && expected.shape == listed.shape)
        shapes = ShapesWithVocabulary(listed, *listed_rows, *rows, model_);
      const bool has_kind = IsFloat(stored.dtype) || !IsFloat(listed.dtype);
      if (coded_.contains(stored.name) || IsComputedBuffer(stored) ||
          stored.name.find(".quant_state.") != std::string::npos ||
          (has_kind && std::ranges::count(shapes, weight.shape) > 0)) {
        continue;
      }
      if (names.empty()) {
        first = fmt::format("{} is {} {}, but by {} it must be {}{}", Quoted(StoredName(stored)),
                            DTypeName(stored.dtype), FormatShape(weight.shape), list_.origin,
                            has_kind ? "" : "floats of the shape ", FormatShape(shapes[0]));
      }
      names.push_back(StoredName(stored));
    }
    if (names.empty()) return;
    if (names.size() > 1) first += ", and so on for " + QuotedList(std::span(names).subspan(1));
    result_.flaws.push_back({names[0], first});
  }

  const FoundModel& model_;
  const WeightList& list_;
  const LibraryNames& library_;
  std::vector<TensorInfo> actual_;
  // The names of the quantized weights, whose stored shapes are those of their codes.
  std::set<std::string> coded_;
  std::map<std::string, const TensorInfo*, std::less<>> by_bare_name_;
  std::map<const NamePattern*, bool> has_match_;
  WeightCheck result_;
};

// Checks that the configuration and the tensors agree on whether the model is quantized.
std::optional<ModelFlaw> CheckQuantization(const FoundModel& model,
                                           const std::vector<QuantizedWeight>& quantized) {
  const std::vector<TensorInfo>& tensors = model.weights->tensors();
  const auto has_scales = [](const QuantizedWeight& weight) { return !weight.auxiliaries.empty(); };
  const auto scaled = std::ranges::find_if(quantized, has_scales);
  const auto unscaled = std::ranges::find_if_not(quantized, has_scales);
  if (scaled != quantized.end() && unscaled != quantized.end()) {
    return ModelFlaw{.name = unscaled->name,
                     .problem = Quoted(unscaled->name) + " is quantized, but its scale is missing",
                     .is_absence = true};
  }
  if (scaled != quantized.end() && !SaysQuantized(model) && !model.library.has_own_code &&
      model.library.is_known) {
    return ModelFlaw{scaled->name, fmt::format("{} is quantized, but config.json does not say how",
                                               Quoted(tensors[scaled->codes].name))};
  }
  const auto is_plain = [](const TensorInfo& tensor) {
    return IsFloat(tensor.dtype) && Words(tensor.name).back().find("scale") == std::string::npos;
  };
  if (model.config.is_quantized && quantized.empty() && std::ranges::all_of(tensors, is_plain))
    return ModelFlaw{"", "config.json has a quantization_config, but no weight is quantized"};
  return std::nullopt;
}

// Checks `model` against the weights that `rules` expect, or returns nothing if the rules do not
// describe it. If the configuration names no class, each class of the rules is tried. The first
// that fits is taken, and if none does, the flaws of the first are reported.
std::optional<WeightCheck> CheckByRules(const FoundModel& model, const Rules& rules,
                                        const std::vector<QuantizedWeight>& quantized) {
  const bool has_prefix = std::ranges::any_of(
      model.weights->tensors(),
      [&](const TensorInfo& each) { return model.library.Bare(each.name) != each.name; });
  const std::string prefix = has_prefix ? model.library.base_prefix + "." : "";
  const bool names_class = !ArchitectureOf(model.config).empty();
  std::optional<WeightCheck> first;
  for (const WeightList& list :
       ExpectedByRules(rules, model.config, prefix, model.weights->path())) {
    // Names with the base prefix show that the model had a head, so classes without one are
    // skipped.
    const auto is_base = [&](const TensorInfo& each) { return each.name.starts_with(prefix); };
    if (first && has_prefix && !names_class && std::ranges::all_of(list.weights, is_base)) continue;
    LibraryNames library(model.config, list.architecture);
    library.base_prefix = model.library.base_prefix;
    WeightCheck check = ListCheck(model, list, library, quantized).Run();
    if (!list.has_head) check.unchecked = "the names of the model's head were not checked";
    if (check.flaws.empty()) return check;
    if (!first) first = std::move(check);
  }
  return first;
}

}  // namespace

WeightCheck CheckWeights(const FoundModel& model, const Expectations& expectations) {
  const WeightList* reference = expectations.reference;
  WeightCheck result{.flaws = FindUnmergedTensors(model, reference)};
  const std::vector<QuantizedWeight> quantized = FindQuantizedWeights(model.weights->tensors());
  if (const auto flaw = CheckQuantization(model, quantized)) result.flaws.push_back(*flaw);
  if (std::ranges::any_of(result.flaws, std::not_fn(&ModelFlaw::is_absence))) return result;

  const auto add = [&](std::vector<ModelFlaw> flaws) {
    // Later checks mostly find the same flaws again, so a flaw is added only if none of its kind is
    // known yet.
    const bool has_absence = std::ranges::any_of(result.flaws, &ModelFlaw::is_absence);
    const bool has_other = !std::ranges::all_of(result.flaws, &ModelFlaw::is_absence);
    for (ModelFlaw& flaw : flaws) {
      if (!(flaw.is_absence ? has_absence : has_other)) result.flaws.push_back(std::move(flaw));
    }
  };
  // The rules need not hold for a model that comes with its own code, or that is quantized in an
  // unknown way.
  std::optional<WeightCheck> by_rules;
  if (expectations.rules != nullptr && !model.library.has_own_code &&
      (!quantized.empty() || !SaysQuantized(model))) {
    by_rules = CheckByRules(model, *expectations.rules, quantized);
  }
  if (by_rules) add(by_rules->flaws);
  result.unchecked = by_rules ? by_rules->unchecked : "the weights' names were not checked";
  const bool is_settled = result.unchecked.empty();
  if (reference != nullptr) {
    WeightCheck check = ListCheck(model, *reference, model.library, quantized).Run();
    add(std::move(check.flaws));
    if (!is_settled) {
      result.copies = std::move(check.copies);
      result.unchecked =
          reference->has_shapes ? check.unchecked : "the weights' shapes were not checked";
    }
  }
  if (is_settled) return result;

  add(CheckLayers(model));
  add(CheckEnds(model));
  add(CheckHead(model));
  add(CheckSizes(model));
  const std::optional<int64_t> rows = VocabularyRows(model, reference);
  if (const std::optional<int64_t> size = ConfiguredVocabulary(model.config);
      rows && rows != size) {
    add({{"", fmt::format("config.json sets vocab_size to {}, but the embedding has {} rows",
                          size.value_or(0), *rows)}});
  }
  return result;
}

}  // namespace shardkeep
