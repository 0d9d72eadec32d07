// Maps the names in one rank's state dict to the keys of torch_dist.
#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/model/naming.h"
#include "convert/formats/megatron/legacy_ranks.h"
#include "convert/model/megatron/weights.h"

namespace shardkeep::megatron {
namespace {

// An entry of a state dict under Megatron-Core's name, with layers and experts counted within the
// rank.
struct Item {
  WeightKey key;
  std::optional<int64_t> expert;
  Value value;
};

// One virtual stage of one rank.
struct ModelChunk {
  RankFile* rank = nullptr;
  int64_t virtual_stage = 0;
  std::vector<std::pair<std::string, Value>> leaves;
  std::vector<Item> items;
};

void AddLeaves(const Value& value, const std::string& name, ModelChunk& chunk) {
  if (value.kind() != Value::Kind::kDict || name.ends_with(kExtraState)) {
    chunk.leaves.emplace_back(name, value);
    return;
  }
  for (const auto& [key, child] : value.entries()) {
    const std::string part = KeyName(key);
    AddLeaves(child, name.empty() ? part : fmt::format("{}.{}", name, part), chunk);
  }
}

// Returns the virtual stages of all ranks, in the order of the model's layers.
std::vector<ModelChunk> ListChunks(LegacyRanks& checkpoint) {
  std::vector<ModelChunk> chunks;
  for (RankFile& rank : checkpoint.ranks) {
    const Value* single = FindField(rank.file.root, "model");
    for (int64_t v = 0; v == 0 || single == nullptr; ++v) {
      const Value* model =
          single != nullptr ? single : FindField(rank.file.root, fmt::format("model{}", v));
      if (model == nullptr) break;
      AddLeaves(*model, "", chunks.emplace_back(ModelChunk{&rank, v, {}, {}}));
    }
  }
  std::ranges::stable_sort(chunks, {}, &ModelChunk::virtual_stage);
  return chunks;
}

bool AnyName(const std::vector<ModelChunk>& chunks, std::string_view part) {
  return std::ranges::any_of(chunks, [&](const ModelChunk& chunk) {
    return std::ranges::any_of(
        chunk.leaves, [&](const auto& leaf) { return leaf.first.find(part) != std::string::npos; });
  });
}

struct Renames {
  std::vector<PrefixChange> model;
  // Lists of changes to a name within a layer, which are applied one after the other.
  std::vector<std::vector<PrefixChange>> layer;
};

const std::vector<PrefixChange>& FusedNorms() {
  static const std::vector<PrefixChange> kChanges = {
      {"input_layernorm.", "self_attention.linear_qkv.layer_norm_"},
      {"pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"}};
  return kChanges;
}

// Returns the renames for a model from before Megatron-Core. There, GPT's layers are called
// "encoder" too, and only the heads tell BERT from GPT.
Renames PreCoreRenames(bool is_bert) {
  const std::string stack = is_bert ? "encoder." : "decoder.";
  Renames renames;
  for (const std::string old : {"language_model.encoder.", "language_model.transformer."}) {
    renames.model.push_back({old + "final_norm.", stack + "final_layernorm."});
    renames.model.push_back({old, stack});
  }
  renames.model.insert(renames.model.end(),
                       {{"language_model.", ""},
                        {"word_embeddings_for_head.", "embedding.word_embeddings."},
                        {"lm_head.bias", "output_layer.bias"},
                        {"lm_head.norm.", "lm_head.layer_norm."},
                        {"lm_head.layernorm.", "lm_head.layer_norm."}});
  renames.layer = {{{"attention.", "self_attention."}},
                   {{"self_attention.query_key_value.", "self_attention.linear_qkv."},
                    {"self_attention.dense.", "self_attention.linear_proj."},
                    {"mlp.dense_h_to_4h.", "mlp.linear_fc1."},
                    {"mlp.dense_4h_to_h.", "mlp.linear_fc2."},
                    {"input_norm.", "input_layernorm."},
                    {"post_attention_norm.", "pre_mlp_layernorm."},
                    {"post_attention_layernorm.", "pre_mlp_layernorm."}},
                   FusedNorms()};
  return renames;
}

Renames ChooseRenames(const LegacyRanks& checkpoint, const std::vector<ModelChunk>& chunks) {
  if (AnyName(chunks, ".inter_attention.")) {
    Fail(ErrorKind::kUnsupported,
         "{}: this is an encoder-decoder model from before Megatron-Core, whose names Shardkeep "
         "does not know. Give one rank's file to read it as it is.",
         checkpoint.ranks[0].file.path);
  }
  if (AnyName(chunks, "language_model.embedding.") && !AnyName(chunks, ".linear_fc1."))
    return PreCoreRenames(AnyName(chunks, "lm_head."));
  Renames renames;
  if (!BoolOf(FindField(checkpoint.args, "untie_embeddings_and_output_weights")).value_or(true)) {
    renames.model = {{std::string(kOutputWeight), std::string(kWordEmbeddings)},
                     {"lm_head.output_layer.weight", std::string(kWordEmbeddings)}};
  }
  // With Transformer Engine's spec, a norm that is not fused, such as the one before the experts,
  // keeps its own name.
  if (!AnyName(chunks, ".layer_norm_weight")) renames.layer = {FusedNorms()};
  return renames;
}

// Removes the expert's number from `path` and returns it, or returns nothing if there is none. The
// number is written as in "local_experts.3.linear_fc1.weight", or Transformer Engine's
// "linear_fc1.weight3".
std::optional<int64_t> TakeExpert(std::string& path) {
  std::optional<std::string_view> rest = After(path, "mlp.experts.");
  if (!rest) return std::nullopt;
  std::optional<int64_t> expert = TakeNumber(*rest, "local_experts.");
  if (expert) {
    rest = After(*rest, ".");
  } else if (rest->starts_with("linear_fc")) {
    const size_t digits = rest->find_last_not_of("0123456789") + 1;
    expert = ParseDecimal(rest->substr(digits));
    rest = rest->substr(0, digits);
  }
  if (!expert || !rest) return std::nullopt;
  path = fmt::format("{}{}", kExpertPrefix, *rest);
  return expert;
}

void MakeItems(ModelChunk& chunk, const Renames& renames) {
  for (const auto& [name, value] : chunk.leaves) {
    const bool is_state = name.ends_with(kExtraState);
    // Megatron drops the output layer's extra state, and a tied weight may be stored as None.
    if (is_state ? name.starts_with("output_layer.") : value.kind() == Value::Kind::kNull) continue;
    Item item{WeightKey(WithChangedPrefix(name, renames.model)), std::nullopt, value};
    if (!item.key.stack.empty()) {
      for (const auto& changes : renames.layer)
        item.key.path = WithChangedPrefix(item.key.path, changes);
      item.expert = TakeExpert(item.key.path);
      if (item.key.layer.value_or(kMaxParameters) >= kMaxParameters ||
          item.expert.value_or(0) >= kMaxParameters ||
          item.key.is_expert() != item.expert.has_value()) {
        Fail(ErrorKind::kCorrupt, "{}: {} is no name of a part of a layer. Copy the file again.",
             chunk.rank->file.path, Quoted(name));
      }
    }
    chunk.items.push_back(std::move(item));
  }
}

// The number of layers in each stack, such as "decoder".
using LayerCounts = std::map<std::string, int64_t>;

// Renumbers the layers across the whole model, and returns how many there are. Stored numbers start
// at 0 in every chunk. Counting them is simpler than following the many arguments that can divide a
// pipeline.
LayerCounts NumberLayers(std::vector<ModelChunk>& chunks) {
  LayerCounts before;
  LayerCounts total;
  for (ModelChunk& chunk : chunks) {
    if (chunk.rank->tp == 0 && chunk.rank->ep == 0) before = total;
    for (Item& item : chunk.items) {
      if (!item.key.layer) continue;
      *item.key.layer += before[item.key.stack];
      total[item.key.stack] = std::max(total[item.key.stack], *item.key.layer + 1);
    }
  }
  return total;
}

void CheckLayerCount(const LegacyRanks& checkpoint, const LayerCounts& counts) {
  const std::optional<int64_t> expected = IntOf(FindField(checkpoint.args, "num_layers"));
  if (counts.size() != 1 || !expected || *expected == counts.begin()->second) return;
  Fail(ErrorKind::kCorrupt, "{}: the arguments say {}, and the ranks hold {}. Copy it again.",
       checkpoint.ranks[0].file.path, Counted(*expected, "layer"), counts.begin()->second);
}

// Returns whether all layers have the same tensors. Only then does Megatron stack them into one
// tensor per name.
bool AreLayersAlike(const Value& args, const std::vector<ModelChunk>& chunks,
                    const LayerCounts& counts) {
  const Value* pattern = FindField(args, "moe_layer_freq");
  if ((pattern != nullptr && IsSequence(*pattern)) || IntOf(pattern).value_or(1) > 1) return false;
  std::map<std::pair<std::string, std::string>, std::set<int64_t>> layers;
  for (const ModelChunk& chunk : chunks) {
    for (const Item& item : chunk.items) {
      if (item.key.layer) layers[{item.key.stack, item.key.path}].insert(*item.key.layer);
    }
  }
  return std::ranges::all_of(layers, [&](const auto& entry) {
    return std::ssize(entry.second) == counts.at(entry.first.first);
  });
}

int64_t LocalExperts(const std::vector<ModelChunk>& chunks) {
  int64_t count = 0;
  for (const ModelChunk& chunk : chunks) {
    for (const Item& item : chunk.items) count = std::max(count, item.expert.value_or(-1) + 1);
  }
  return count;
}

}  // namespace

void NameEntries(LegacyRanks& checkpoint) {
  std::vector<ModelChunk> chunks = ListChunks(checkpoint);
  const Renames renames = ChooseRenames(checkpoint, chunks);
  for (ModelChunk& chunk : chunks) MakeItems(chunk, renames);
  const LayerCounts counts = NumberLayers(chunks);
  CheckLayerCount(checkpoint, counts);
  const bool is_stacked = AreLayersAlike(checkpoint.args, chunks, counts);
  const int64_t experts = LocalExperts(chunks);
  for (const ModelChunk& chunk : chunks) {
    for (const auto& [key, expert, value] : chunk.items) {
      LocalEntry& entry = chunk.rank->entries.emplace_back(LocalEntry{key.path, {}, {}, value});
      if (key.layer && is_stacked) {
        entry = {fmt::format("{}.layers.{}", key.stack, key.path),
                 {*key.layer},
                 {counts.at(key.stack)},
                 value};
      } else if (key.layer) {
        entry.key = fmt::format("{}.layers.{}.{}", key.stack, *key.layer, key.path);
      }
      if (expert) {
        entry.position.push_back(chunk.rank->ep * experts + *expert);
        entry.grid.push_back(checkpoint.sizes.ep * experts);
      }
    }
  }
}

}  // namespace shardkeep::megatron
