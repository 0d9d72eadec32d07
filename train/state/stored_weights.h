// Finds a model's weights among the tensors of a checkpoint that any program wrote.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "convert/model/model_view.h"
#include "train/state/model_schema.h"

namespace shardkeep::train {

// Recognizes the names that a checkpoint may give a schema's weights, once the prefixes of wrappers
// are gone.
class WeightNames {
 public:
  explicit WeightNames(const ModelSchema& schema);

  // Returns the weight that `name` refers to, or null. `name` may be a tied name, and may lack the
  // base model's prefix.
  const WeightInfo* Find(std::string_view name) const;
  bool IsBuffer(const std::string& name) const;
  // Returns whether `name` lies inside one of the model's top-level modules.
  bool IsInModel(std::string_view name) const;

 private:
  const ModelSchema& schema_;
  std::string base_prefix_;  // The base model's prefix with its dot, such as "transformer.".
  std::map<std::string, const WeightInfo*, std::less<>> weights_;
};

// Returns the tensors of the model whose names `is_expected` accepts. Throws Error
// (kInvalidArgument) if the checkpoint has several such models.
ModelWeights FindModel(const ModelView& view, std::function<bool(const std::string&)> is_expected);

// Returns the tensors of the model that `schema` describes. Throws Error: kInvalidArgument if the
// checkpoint has several such models, and kUnsupported for a kind of model that cannot be trained,
// such as a quantized one.
ModelWeights FindModel(const ModelView& view, const ModelSchema& schema);

// A map from the name of each weight to the index of its tensor in the source.
using StoredWeights = std::map<std::string, size_t>;

// Matches each weight of `schema` with a tensor of `model`, and names the tensors that it leaves
// out in a note, except known buffers. Only rank 0 compares the copies of a tied weight, so call
// this inside Group::OnAll. Throws Error (kInvalidArgument or kUnsupported) if the tensors do not
// fit the schema.
StoredWeights FindWeights(const Source& source, const ModelWeights& model,
                          const ModelSchema& schema, const Context& context);

}  // namespace shardkeep::train
