// Finds an inventory's weights among the tensors of any checkpoint.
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

// The names by which a checkpoint may know the weights, once the prefixes of wrappers are gone.
class WeightNames {
 public:
  explicit WeightNames(const ModelSchema& schema);

  // For a tied name too, and for one without the base model's prefix. Null for any other.
  const WeightInfo* Find(std::string_view name) const;
  bool IsBuffer(const std::string& name) const;
  // Whether it lies inside one of the model's modules.
  bool IsInModel(std::string_view name) const;

 private:
  const ModelSchema& schema_;
  std::string base_prefix_;  // With its dot.
  std::map<std::string, const WeightInfo*, std::less<>> weights_;
};

// Returns the tensors of the model whose names `is_expected` accepts. Throws Error
// (kInvalidArgument) if the checkpoint has several such models.
ModelWeights FindModel(const ModelView& view, std::function<bool(const std::string&)> is_expected);

// Does the same for the model of `inventory`. It also throws Error (kUnsupported) for a kind of
// model that cannot be trained, such as a quantized one.
ModelWeights FindModel(const ModelView& view, const ModelSchema& schema);

// From the name of each weight to its place in the source.
using StoredWeights = std::map<std::string, size_t>;

// Notes what it leaves out. Only rank 0 compares the copies of a tied weight, so call this in a
// step of the group. Throws Error (kInvalidArgument or kUnsupported).
StoredWeights FindWeights(const Source& source, const ModelWeights& model,
                          const ModelSchema& schema, const Context& context);

}  // namespace shardkeep::train
