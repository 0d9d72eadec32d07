// Finds the size of a model's vocabulary, which fine-tuning often changes without updating
// config.json.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "convert/expected/expectations.h"

namespace shardkeep {

// Returns the vocab_size of the configuration, or of the language model that it nests.
std::optional<int64_t> ConfiguredVocabulary(const ModelConfig& config);

// Returns the number of rows of the model's embedding, if it is certain that vocab_size must be
// that number. `reference` may be null.
std::optional<int64_t> VocabularyRows(const FoundModel& model, const WeightList* reference);

// Returns the shapes that `weight`, from a reference model with `reference_rows` tokens, may have
// in a `model` with `rows` tokens. There are two if its extent may equal the vocabulary's by
// chance.
std::vector<Dims> ShapesWithVocabulary(const TensorInfo& weight, int64_t reference_rows,
                                       int64_t rows, const FoundModel& model);

// Returns the number of rows of the token embeddings among `weights`, or nothing if there is no
// embedding or they differ in that number.
std::optional<int64_t> EmbeddingRows(std::span<const TensorInfo> weights,
                                     const LibraryNames& library);

}  // namespace shardkeep
