// Plans how tensor parallelism cuts a model's weights, by what the architecture's rule file says.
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
  // The split borrows `spec`. `tp` is the number of tensor-parallel ranks.
  WeightSplit(const TransformerSpec& spec, int64_t tp);

  // Returns what `tp` does not divide, as Architecture::NotDividedByRanks does. The other methods
  // may be used only if the result is empty.
  std::string NotDivided() const;

  // Returns whether the weight `name` is used inside a tensor-parallel region.
  bool IsInside(const std::string& name) const { return weights_.at(name).split != nullptr; }

  // Returns how many neighbouring ranks hold the same part of the weight `name`.
  int64_t SharersOf(const std::string& name) const;

  Sharding PartOf(const std::string& name, int64_t rank) const;

  // Returns the size of each rank's share of the vocabulary. Padding makes the shares equal, and
  // aligns the rows of the logits.
  int64_t VocabularyPerRank() const;
  Sharding PartOfVocabulary(Sharding whole, int dim, int64_t rank) const;

 private:
  struct Weight {
    Dims shape;
    // The rule's cut, or null if every rank has the whole weight.
    const TensorRule::TensorSplit* split = nullptr;
    int64_t units = 0;  // The number of heads or columns that the ranks must divide.
    bool is_vocabulary = false;
  };

  const TransformerSpec& spec_;
  int64_t tp_;
  std::map<std::string, Weight> weights_;
};

}  // namespace shardkeep::train
