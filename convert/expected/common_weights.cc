#include "convert/expected/common_weights.h"

#include <algorithm>
#include <set>

#include "ckpt/base/fail.h"
#include "convert/expected/expectations.h"
#include "convert/expected/module_names.h"
#include "convert/model/model_view.h"
#include "convert/model/small_reads.h"
#include "convert/model/words.h"
#include "convert/transform/derivation.h"

namespace shardkeep {
namespace {

void ReadPart(const ModuleWeight& weight, const ModuleWeight::Part& part, DType dtype,
              const Piece& wanted, std::vector<TensorRead>& reads) {
  const std::optional<Box> box = Intersect(wanted.box, part.box);
  if (!box) return;
  Piece piece = SubPiece(wanted, dtype, *box);
  for (size_t d = 0; d < box->offset.size(); ++d) piece.box.offset[d] -= part.box.offset[d];
  for (Dims* dims : {&piece.box.offset, &piece.box.shape, &piece.strides}) {
    if (dims->size() > part.offset.size()) dims->erase(dims->begin());
    if (weight.is_transposed) std::swap(dims->back(), (*dims)[dims->size() - 2]);
  }
  for (size_t d = 0; d < part.offset.size(); ++d) piece.box.offset[d] += part.offset[d];
  reads.push_back({part.tensor, std::move(piece)});
}

// Builds one of the two Sources that CommonWeights returns, from a Source that holds the model's
// weights as they are stored.
class Side {
 public:
  explicit Side(const SourcePtr& weights) : derivation_(weights) {
    derivation_.tensors.clear();
    derivation_.objects.clear();
  }

  void Add(std::string name, const ModuleWeight& weight) {
    if (!names_.insert(name).second) name += " (a second copy)";
    const size_t first = weight.parts[0].tensor;
    TensorInfo info = derivation_.base->tensors()[first];
    if (weight.shape == info.shape && !weight.is_transposed) {
      info.name = std::move(name);
      info.alias_of.reset();
      info.attributes.clear();
      derivation_.tensors.push_back({std::move(info), first});
      return;
    }
    derivation_.Add(
        std::move(name), info.dtype, weight.shape,
        [weight, dtype = info.dtype](const Piece& wanted, std::vector<TensorRead>& reads) {
          for (const ModuleWeight::Part& part : weight.parts)
            ReadPart(weight, part, dtype, wanted, reads);
        },
        weight.is_transposed);
  }

  const Source& base() const { return *derivation_.base; }
  SourcePtr Finish() && { return std::move(derivation_).Finish(); }

 private:
  Derivation derivation_;
  std::set<std::string> names_;
};

// `weight` is in `source`, but the other checkpoint lacks it. If it is tied to a weight that both
// have, this returns the other checkpoint's copy of that one, which transformers would load in its
// place. Otherwise it returns null. `own` and `other` are the members of a pair that belong to
// `source` and to the other checkpoint.
template <typename Own, typename Other>
const ModuleWeight* TiedStandIn(const ModuleWeight& weight, const Source& source,
                                const WeightPairs& pairs, const LibraryNames& library, Own own,
                                Other other) {
  const auto original_of = [&](const std::string& name) {
    const std::string bare(library.Bare(ModuleNameOf(name, library)));
    const auto tie = library.tied.find(bare);
    return tie != library.tied.end() ? tie->second : bare;
  };
  const TensorInfo& tensor = source.tensors()[weight.parts[0].tensor];
  const bool may_be_tied = library.tied.empty() && weight.parts.size() == 1 &&
                           !tensor.shape.empty() && !Words(tensor.name).HasNumber();
  const bool may_be_head = tensor.shape.size() == 2 && source.FindObject(kConfigObject);
  const bool has_pattern = MatchesAny(library.tied_patterns, weight.name);
  const std::string original = original_of(weight.name);
  for (const auto& pair : pairs.both) {
    const ModuleWeight& partner = pair.*own;
    if (partner.shape != weight.shape || partner.parts.size() != 1) continue;
    const TensorInfo& stored = source.tensors()[partner.parts[0].tensor];
    const bool is_alias =
        tensor.alias_of.value_or(tensor.name) == stored.alias_of.value_or(stored.name);
    if (original_of(partner.name) == original
            ? library.ties_weights || weight.name.ends_with(".embed_tokens.weight")
            : (has_pattern || (may_be_tied && (is_alias || may_be_head))) &&
                  AreSameTensor(source, weight.parts[0].tensor, partner.parts[0].tensor)) {
      return &(pair.*other);
    }
  }
  return nullptr;
}

// Returns whether transformers ignores `weight` when it loads, and `other` has no tensor that the
// same pattern ignores.
bool IsPassedOver(const ModuleWeight& weight, const Source& other, const LibraryNames& library) {
  return std::ranges::any_of(library.ignored, [&](const NamePattern& pattern) {
    return pattern.Search(weight.name) &&
           std::ranges::none_of(other.tensors(), [&](const TensorInfo& tensor) {
             return pattern.Search(tensor.name).has_value();
           });
  });
}

SourcePtr WithConfigOf(const SourcePtr& source, const Source& other) {
  const std::optional<std::string> config = ReadConfigText(other);
  if (!config || ReadConfigText(*source)) return source;
  Derivation derivation(source);
  derivation.SetBytes(std::string(kConfigObject), *config);
  return std::move(derivation).Finish();
}

// Returns the weights of `model` together with those that were trained beside it, such as a head on
// top. So an export that lacks the latter compares as different.
SourcePtr WithStrays(const FoundModel& model, const SourcePtr& source) {
  if (model.weights->tensors().empty())
    Fail(ErrorKind::kInvalidArgument, "{}: there are no model weights to compare.", source->path());
  Derivation derivation(source);
  derivation.tensors.clear();
  derivation.left_out = model.weights->contents().left_out;
  const auto add = [&](const std::string& name, const std::string& stored) {
    const size_t index = source->TensorIndex(stored);
    derivation.tensors.push_back({source->tensors()[index], index});
    derivation.tensors.back().info.name = name;
  };
  for (const auto& [name, stored] : model.stored_names) add(name, stored);
  for (const std::string& name : model.strays)
    add(model.stored_names.contains(name) ? name + " (beside the model)" : name, name);
  return std::move(derivation).Finish();
}

}  // namespace

WeightsToCompare CommonWeights(const SourcePtr& a, const SourcePtr& b, const Rules* rules) {
  // The checkpoint that is more likely to be a bare model goes first, since its names are used to
  // find the model in the other.
  const auto doubt = [](const Source& source) {
    return std::pair(ModelView(source).IsTrainingState(), !source.FindObject(kConfigObject));
  };
  if (doubt(*b) < doubt(*a)) {
    WeightsToCompare swapped = CommonWeights(b, a, rules);
    std::swap(swapped.a, swapped.b);
    return swapped;
  }
  const SourcePtr x = WithConfigOf(a, *b);
  const SourcePtr y = WithConfigOf(b, *a);
  // A prefix that might be a wrapper's may stay on the first model, since the second is matched to
  // whatever names the first has.
  FoundModel first = FindModel(x, {.rules = rules, .is_renamed = true});
  NameOriginalsOfTies(first);
  const WeightList names{.weights = first.weights->tensors()};
  FoundModel second = FindModel(y, {.rules = rules, .reference = &names, .is_renamed = true});
  NameOriginalsOfTies(second);

  Side left(WithStrays(first, x));
  Side right(WithStrays(second, y));
  const LibraryNames& library = first.library;
  const WeightPairs pairs = PairWeights(left.base().tensors(), right.base().tensors(), library);
  for (const auto& [p, q] : pairs.both) {
    left.Add(p.name, p);
    right.Add(p.name, q);
  }
  using Pair = std::pair<ModuleWeight, ModuleWeight>;
  const auto add_rest = [&](const std::vector<ModuleWeight>& weights, Side& side, Side& opposite,
                            const LibraryNames& loader, auto own, auto other) {
    for (const ModuleWeight& weight : weights) {
      if (IsPassedOver(weight, opposite.base(), library)) continue;
      side.Add(weight.name, weight);
      if (const ModuleWeight* tied = TiedStandIn(weight, side.base(), pairs, loader, own, other))
        opposite.Add(weight.name, *tied);
    }
  };
  add_rest(pairs.only_a, left, right, second.library, &Pair::first, &Pair::second);
  add_rest(pairs.only_b, right, left, first.library, &Pair::second, &Pair::first);
  std::set<std::string> others(first.others.begin(), first.others.end());
  others.insert(second.others.begin(), second.others.end());
  return {std::move(left).Finish(), std::move(right).Finish(), std::move(others)};
}

}  // namespace shardkeep
