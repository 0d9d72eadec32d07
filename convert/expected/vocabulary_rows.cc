#include "convert/expected/vocabulary_rows.h"

#include <algorithm>
#include <set>

#include "ckpt/base/text.h"
#include "convert/containers/pickle/python.h"
#include "convert/model/words.h"

namespace shardkeep {
namespace {

// Returns whether `weight` is a token embedding. If transformers does not know the model, the usual
// names of embeddings are tried.
bool IsEmbedding(const TensorInfo& weight, const LibraryNames& library) {
  const Words words(weight.name);
  if (words.size() < 2 || words.back() != "weight" || weight.shape.size() != 2) return false;
  const std::string_view module = words[words.size() - 2];
  return library.is_known ? module == library.embedding
                          : IsAmong(module, {"embed_tokens", "word_embeddings", "wte", "shared",
                                             "tok_embeddings", "embed_in"});
}

// Returns whether the setting `key`, or any that its `value` nests, is `size` although it is
// neither vocab_size nor a token's id.
bool IsAnotherSize(const Value& key, const Value& value, int64_t size) {
  if (value.kind() == Value::Kind::kInt)
    return value.AsInt() == size && key != Value("vocab_size") && !KeyName(key).ends_with("_id");
  return std::ranges::any_of(EntriesOf(&value), [&](const auto& entry) {
    return IsAnotherSize(entry.first, entry.second, size);
  });
}

}  // namespace

std::optional<int64_t> ConfiguredVocabulary(const ModelConfig& config) {
  const auto nested = IntOf(FieldOf(config.Find("text_config"), "vocab_size"));
  return nested ? nested : IntOf(config.Find("vocab_size"));
}

std::optional<int64_t> EmbeddingRows(std::span<const TensorInfo> weights,
                                     const LibraryNames& library) {
  std::set<int64_t> rows;
  for (const TensorInfo& weight : weights) {
    if (IsEmbedding(weight, library)) rows.insert(weight.shape[0]);
  }
  return rows.size() == 1 ? std::optional(*rows.begin()) : std::nullopt;
}

std::optional<int64_t> VocabularyRows(const FoundModel& model, const WeightList* reference) {
  const std::optional<int64_t> configured = ConfiguredVocabulary(model.config);
  // A model with code of its own may pad its embedding, unless the reference shows otherwise.
  const bool is_certain =
      (model.library.is_known && !model.library.has_own_code) ||
      (reference != nullptr && EmbeddingRows(reference->weights, model.library) == configured);
  if (!configured || !is_certain) return std::nullopt;
  return EmbeddingRows(model.weights->tensors(), model.library);
}

std::vector<Dims> ShapesWithVocabulary(const TensorInfo& weight, int64_t reference_rows,
                                       int64_t rows, const FoundModel& model) {
  const Words words(weight.name);
  Dims resized = weight.shape;
  const auto first = std::ranges::find_if(resized, [](int64_t size) { return size != 1; });
  if (first == resized.end() || *first != reference_rows || words.HasNumber())
    return {weight.shape};
  *first = rows;

  const auto is_tied = [&, bare = model.library.Bare(weight.name)](const auto& tie) {
    return tie.first == bare || tie.second == bare;
  };
  const bool is_certain = IsEmbedding(weight, model.library) ||
                          std::ranges::any_of(model.library.tied, is_tied) ||
                          words[0] == "lm_head" || words[0] == "embed_out" ||
                          std::ranges::none_of(model.config.values, [&](const auto& entry) {
                            return IsAnotherSize(entry.first, entry.second, reference_rows);
                          });
  if (is_certain) return {resized};
  return {resized, weight.shape};
}

}  // namespace shardkeep
