#include "convert/expected/common_checks.h"

#include <algorithm>
#include <map>
#include <set>
#include <string>

#include <fmt/core.h>

#include "ckpt/base/text.h"
#include "convert/containers/pickle/python.h"
#include "convert/expected/module_names.h"
#include "convert/expected/vocabulary_rows.h"
#include "convert/model/words.h"

namespace shardkeep {
namespace {

bool IsAdapterWord(std::string_view word) {
  return IsAmong(word, {"base_layer", "lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B",
                        "modules_to_save", "ia3_l"});
}

// The names in each layer, by the layer's number.
using LayerList = std::map<int64_t, std::set<std::string_view>>;

// Returns the lists of layers by their prefixes, such as "model.layers.".
std::map<std::string_view, LayerList> FindLayerLists(const FoundModel& model) {
  std::map<std::string_view, LayerList> lists;
  for (const TensorInfo& weight : model.weights->tensors()) {
    const Words words(weight.name);
    const size_t at = words.FindNumber();
    if (at == 0 || at + 1 >= words.size() ||
        !IsAmong(words[at - 1], {"layers", "layer", "h", "blocks", "block"})) {
      continue;
    }
    lists[words.Before(at)][ParseDecimal(words[at]).value_or(0)].insert(words.From(at + 1));
  }
  return lists;
}

// The setting of config.json that gives the number of layers, with its value.
struct LayerCount {
  std::string key;
  int64_t layers = 0;
  bool may_have_more = false;  // If true, extra layers for multi-token prediction may follow.
};

std::optional<LayerCount> ConfiguredLayers(const ModelConfig& config) {
  Variables values;
  for (const auto& [key, value] : EntriesOf(config.Find("text_config")))
    values[KeyName(key)] = value;
  if (values.empty()) values = config.values;
  const bool may_have_more = std::ranges::any_of(values, [](const auto& entry) {
    const std::string& key = entry.first;
    return IsTrue(entry.second) && (key.find("nextn") != key.npos || key.find("mtp") != key.npos);
  });
  for (const char* key : {"num_hidden_layers", "n_layer", "n_layers", "num_layers"}) {
    const auto found = values.find(key);
    if (found != values.end() && found->second.kind() == Value::Kind::kInt)
      return LayerCount{key, found->second.AsInt(), may_have_more};
  }
  return std::nullopt;
}

std::optional<ModelFlaw> CheckCount(std::string_view prefix, const LayerList& list,
                                    const LayerCount& count, const LibraryNames& library) {
  const auto layer = [&](int64_t number) { return fmt::format("{}{}.", prefix, number); };
  const std::string setting = fmt::format("config.json sets {} to {}", count.key, count.layers);
  for (int64_t number = 0; number < count.layers; ++number) {
    if (list.contains(number)) continue;
    return ModelFlaw{.problem = fmt::format("{}, but there are no weights under {}", setting,
                                            Quoted(layer(number))),
                     .is_absence = true};
  }
  const auto beyond = list.lower_bound(count.layers);
  if (beyond == list.end() || count.may_have_more) return std::nullopt;
  const std::string name = layer(beyond->first) + std::string(*beyond->second.begin());
  if (MatchesAny(library.ignored, name)) return std::nullopt;
  return ModelFlaw{name, fmt::format("{}, but there are weights under {} too", setting,
                                     Quoted(layer(beyond->first)))};
}

// Returns a flaw if exactly one layer of `list` lacks weights that all the others have. The first
// layer is often special, the last may share some weights, and some models mix kinds of layers. But
// no real model has a single middle layer with only a part of what all others have, or a last layer
// without a whole block such as the MLP.
std::optional<ModelFlaw> CheckAlike(std::string_view prefix, const LayerList& list) {
  if (list.size() < 3) return std::nullopt;
  const std::set<std::string_view>& usual = list.begin()->second;
  const auto differs = [&](const auto& layer) { return layer.second != usual; };
  if (std::ranges::count_if(list, differs) != 1) return std::nullopt;
  const auto& [number, names] = *std::ranges::find_if(list, differs);
  if (!std::ranges::includes(usual, names)) return std::nullopt;
  const auto modules_of = [](const std::set<std::string_view>& layer) {
    std::set<std::string_view> modules;
    for (const std::string_view name : layer) {
      if (Words(name).size() > 2) modules.insert(Words(name)[0]);
    }
    return modules;
  };
  if (number == list.rbegin()->first && modules_of(names) == modules_of(usual)) return std::nullopt;
  std::vector<std::string> missing;
  for (const std::string_view name : usual) {
    if (!names.contains(name)) missing.push_back(fmt::format("{}{}.{}", prefix, number, name));
  }
  return ModelFlaw{.name = missing[0],
                   .problem = "one layer lacks what all others have: " + QuotedList(missing),
                   .is_absence = true};
}

}  // namespace

std::vector<ModelFlaw> FindUnmergedTensors(const FoundModel& model, const WeightList* reference) {
  if (model.library.has_own_code && reference == nullptr) return {};
  std::set<std::string_view> own;
  for (size_t i = 0; reference != nullptr && i < reference->weights.size(); ++i)
    own.insert(model.library.Bare(reference->weights[i].name));
  for (const auto& [name, stored] : model.stored_names) {
    const Words words(name);
    if (own.contains(model.library.Bare(name))) continue;
    if (words.Find(IsAdapterWord) < words.size()) {
      return {
          {stored,
           fmt::format("{} belongs to a PEFT adapter such as LoRA, whose settings are not "
                       "stored with it",
                       Quoted(stored)),
           "Merge the adapter into the weights with PEFT's merge_and_unload(), and save those."}};
    }
    if (words.back() == "weight_orig" && !model.library.is_known) continue;
    if (words.back() == "weight_orig" || words.back() == "_flat_param") {
      return {{stored,
               fmt::format("{} is not yet the weight that the model computes with", Quoted(stored)),
               "Save the model again after torch.nn.utils.prune.remove(), or with FSDP's full or "
               "sharded state dict."}};
    }
  }
  return {};
}

std::vector<ModelFlaw> CheckLayers(const FoundModel& model) {
  const std::map<std::string_view, LayerList> lists = FindLayerLists(model);
  const bool is_plain = model.library.is_known && !model.library.has_own_code;
  std::vector<ModelFlaw> flaws;
  if (model.library.has_other_layers || (!is_plain && lists.size() != 1)) return flaws;

  // The configuration's count may refer to any one of the lists of layers. If it fits none, the
  // flaw of the longest list is reported.
  const std::optional<LayerCount> count = ConfiguredLayers(model.config);
  if (count) {
    size_t most = 0;
    for (const auto& [prefix, list] : lists) {
      const std::optional<ModelFlaw> flaw = CheckCount(prefix, list, *count, model.library);
      if (!flaw) {
        flaws.clear();
        break;
      }
      if (list.size() > most) flaws = {*flaw};
      most = std::max(most, list.size());
    }
  }
  for (const auto& [prefix, list] : lists) {
    const std::string_view side = prefix.find("decoder.") != prefix.npos ? "decoder" : "encoder";
    const std::string key = fmt::format("{}_layers", side);
    const std::optional<int64_t> layers = IntOf(model.config.Find(key));
    // Only a list that the configuration counts must have layers that are alike. The stages of a
    // head, for example, may differ.
    const bool is_counted =
        std::ssize(list) == (count ? count->layers : 0) || std::ssize(list) == layers;
    std::optional<ModelFlaw> flaw = is_counted ? CheckAlike(prefix, list) : std::nullopt;
    if (layers && model.library.Bare(prefix) == fmt::format("{}.layers.", side) && !flaw)
      flaw = CheckCount(prefix, list, {key, *layers}, model.library);
    if (flaw) flaws.push_back(std::move(*flaw));
  }
  return flaws;
}

std::vector<ModelFlaw> CheckEnds(const FoundModel& model) {
  const LibraryNames& library = model.library;
  if (library.has_own_code) return {};
  std::map<std::string, const TensorInfo*, std::less<>> weights;
  for (const TensorInfo& weight : model.weights->tensors()) {
    weights.emplace(library.Bare(weight.name), &weight);
    weights.emplace(library.Bare(ModuleNameOf(weight.name, library)), &weight);
  }
  std::vector<ModelFlaw> flaws;
  const auto lacks = [&](const std::string& name) {
    flaws.push_back({.name = name, .problem = "there is no " + Quoted(name), .is_absence = true});
  };
  for (const auto& [copy, original] : library.tied) {
    const auto second = weights.find(copy);
    const auto first = weights.find(original);
    const auto is_there = [&, &original = original](const auto& tie) {
      return tie.second == original && weights.contains(tie.first);
    };
    // Numbered heads and the missing parts of a composite model are skipped. Their count and their
    // types may differ from those of the model from which transformers_names.json was made.
    if (!copy.ends_with("weight") || Words(copy).HasNumber() ||
        (library.is_composite && first == weights.end()))
      continue;
    if (first == weights.end()) {
      if (!library.ties_weights || std::ranges::none_of(library.tied, is_there)) lacks(original);
    } else if (second == weights.end()) {
      if (!library.ties_weights && !copy.ends_with(".embed_tokens.weight")) lacks(copy);
    } else if (first->second->shape != second->second->shape &&
               EmbeddingRows({first->second, 1}, library) && library.ties_weights) {
      flaws.push_back({second->second->name,
                       fmt::format("{} is {} and {} is {}, but config.json ties them",
                                   Quoted(first->second->name), FormatType(*first->second),
                                   Quoted(second->second->name), FormatType(*second->second))});
    }
  }
  return flaws;
}

bool IsOfAnotherHead(const std::string& name, const LibraryNames& library) {
  return !library.head.empty() && !library.IsInHead(name) &&
         std::ranges::count(library.modules, Words(name)[0]) == 0 &&
         IsAmong(Words(name)[0],
                 {"lm_head", "cls", "score", "classifier", "classification_head", "pre_classifier",
                  "qa_outputs", "vocab_layer_norm", "vocab_projector", "vocab_transform"});
}

std::vector<ModelFlaw> CheckHead(const FoundModel& model) {
  const LibraryNames& library = model.library;
  if (library.has_own_code || library.head.empty()) return {};
  const std::string architecture = ArchitectureOf(model.config);
  const int64_t labels = std::ssize(EntriesOf(model.config.Find("id2label")));
  bool has_head = false;
  bool has_labels = labels == 0 || !architecture.ends_with("Classification") ||
                    architecture.find("ZeroShot") != std::string::npos;
  for (const TensorInfo& weight : model.weights->tensors()) {
    const std::string name = ModuleNameOf(weight.name, library);
    if (IsOfAnotherHead(name, library) && !MatchesAny(library.ignored, weight.name)) {
      return {{weight.name, fmt::format("config.json names the class {}, which has no place for {}",
                                        Quoted(architecture), Quoted(weight.name))}};
    }
    if (!library.IsInHead(name) && !library.IsInHead(weight.name)) continue;
    has_head = true;
    has_labels |= std::ranges::count(weight.shape, labels) > 0;
  }
  if (has_head && !has_labels) {
    return {{"", fmt::format("config.json has {}, but no weight of the head has that size",
                             Counted(labels, "label"))}};
  }
  // A head that is nothing but a tied matrix need not be stored.
  if (has_head || !library.tied.empty() || !library.tied_patterns.empty()) return {};
  return {
      {.problem = fmt::format("config.json names the class {}, but there are no weights under {}",
                              Quoted(architecture), QuotedList(library.head)),
       .is_absence = true}};
}

std::vector<ModelFlaw> CheckSizes(const FoundModel& model) {
  const std::optional<int64_t> width = IntOf(model.config.Find("hidden_size"));
  // If a model has no token embedding, it is possible that no tensor has hidden_size as an extent.
  bool has_width = !width || model.library.embedding.empty() || model.library.is_composite ||
                   model.library.has_own_code;
  for (const TensorInfo& weight : model.weights->tensors()) {
    if (weight.shape == Dims{0} && weight.name.ends_with(".weight")) {
      return {{weight.name,
               fmt::format("{} is empty, as ZeRO 3 leaves a weight that was not gathered",
                           Quoted(weight.name)),
               "Convert DeepSpeed's own checkpoint."}};
    }
    has_width |= std::ranges::count(weight.shape, width.value_or(0)) > 0;
  }
  if (has_width) return {};
  return {{"", fmt::format("config.json sets hidden_size to {}, but no weight has that size",
                           width.value_or(0))}};
}

}  // namespace shardkeep
