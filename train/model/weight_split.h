// How tensor parallelism cuts a model's weights. That stands in the architecture's rule file.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "ckpt/model/sharding.h"
#include "convert/rules/rules.h"
#include "train/model/spec.h"

namespace shardkeep::train {

class WeightSplit {
 public:
  // `spec` is borrowed.
  WeightSplit(const TransformerSpec& spec, int64_t tp);

  // As Architecture::NotDividedByRanks. The rest is for a split that divides the model.
  std::string NotDivided() const;

  // Whether a weight is used inside a tensor-parallel region.
  bool IsInside(const std::string& name) const { return weights_.at(name).split != nullptr; }

  // How many neighbouring ranks hold the same part of a weight.
  int64_t SharersOf(const std::string& name) const;

  Sharding PartOf(const std::string& name, int64_t rank) const;

  // A rank's share of a dimension that has one place for each token id. Padding makes the shares
  // equal, and aligns the rows of the logits.
  int64_t VocabularyPerRank() const;
  Sharding PartOfVocabulary(Sharding whole, int dim, int64_t rank) const;

 private:
  struct Weight {
    Dims shape;
    const TensorRule::TensorSplit* split = nullptr;  // Null if every rank has all of it.
    int64_t units = 0;                               // What the ranks must divide.
    bool is_vocabulary = false;
  };

  const TransformerSpec& spec_;
  int64_t tp_;
  std::map<std::string, Weight> weights_;
};

}  // namespace shardkeep::train
