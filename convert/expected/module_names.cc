#include "convert/expected/module_names.h"

#include <algorithm>
#include <functional>
#include <map>
#include <optional>

#include "ckpt/base/text.h"

namespace shardkeep {
namespace {

using How = SpellingRule::How;

// A match of a SpellingRule in a name, with the text before and after the match.
struct Application {
  const SpellingRule* rule = nullptr;
  size_t pattern = 0;
  std::string before;
  std::string group;
  std::string after;

  std::string Result(size_t target = 0) const {
    std::string middle = rule->to[target];
    if (const size_t at = middle.find("\\1"); at != std::string::npos) middle.replace(at, 2, group);
    return before + middle + after;
  }
};

std::optional<Application> Apply(const SpellingRule& rule, std::string_view name,
                                 const LibraryNames& library) {
  size_t start = 0;
  if (rule.scope) {
    const std::string scope = rule.scope->empty() ? "" : *rule.scope + ".";
    if (const std::string_view bare = library.Bare(name); bare.starts_with(scope)) {
      start = name.size() - bare.size() + scope.size();
    } else if (name.starts_with(scope)) {
      start = scope.size();
    } else {
      return std::nullopt;
    }
  }
  for (size_t i = 0; i < rule.from.size(); ++i) {
    if (const std::optional<NamePattern::Match> match = rule.from[i].Search(name.substr(start))) {
      return Application{&rule, i, std::string(name.substr(0, start + match->begin)),
                         std::string(match->group), std::string(name.substr(start + match->end))};
    }
  }
  return std::nullopt;
}

// Applies all renaming rules to `name` in turn. Returns the match of the first rule that then
// stacks, joins, splits or transposes the tensor, if there is one.
std::optional<Application> Respell(std::string& name, const LibraryNames& library) {
  for (const SpellingRule& rule : library.spelling) {
    if (rule.how != How::kRename) continue;
    if (const std::optional<Application> found = Apply(rule, name, library)) name = found->Result();
  }
  for (const SpellingRule& rule : library.spelling) {
    if (rule.how == How::kRename) continue;
    if (std::optional<Application> found = Apply(rule, name, library)) return found;
  }
  return std::nullopt;
}

ModuleWeight AsStored(std::span<const TensorInfo> tensors, size_t index) {
  const Dims& shape = tensors[index].shape;
  return {tensors[index].name, shape, {{index, WholeBox(shape), Dims(shape.size())}}};
}

void SwapLastDimensions(ModuleWeight& weight) {
  if (weight.shape.size() < 2) return;
  std::swap(weight.shape.back(), weight.shape[weight.shape.size() - 2]);
  weight.parts[0].box = WholeBox(weight.shape);
  weight.is_transposed = true;
}

// The stored tensors that one rule fuses into a weight. `members` has their indices, by the number
// in their name and then by the rule's pattern that they match.
struct Fusion {
  const SpellingRule* rule = nullptr;
  std::map<std::pair<int64_t, size_t>, size_t> members;
};

// Returns the weight `name` that `fusion` makes, or nothing if one of its members is missing or
// does not fit the others.
std::optional<ModuleWeight> Fuse(const std::string& name, const Fusion& fusion,
                                 std::span<const TensorInfo> tensors) {
  const size_t kinds = fusion.rule->from.size();
  const auto dim = static_cast<size_t>(fusion.rule->dim);
  const bool stacks = fusion.rule->how == How::kStack;
  const TensorInfo& first = tensors[fusion.members.begin()->second];
  if (fusion.members.size() % kinds != 0 || dim >= first.shape.size()) return std::nullopt;

  ModuleWeight weight{name, first.shape};
  for (const auto& [key, index] : fusion.members) {
    const auto [number, kind] = key;
    Box box = WholeBox(tensors[index].shape);
    Dims alike = first.shape;
    if (!stacks && box.shape.size() == alike.size()) alike[dim] = box.shape[dim];
    if (std::cmp_not_equal(number, weight.parts.size() / kinds) || box.shape != alike ||
        tensors[index].dtype != first.dtype) {
      return std::nullopt;
    }
    box.offset[dim] = kind == 0 ? 0 : weight.shape[dim];
    weight.shape[dim] = box.offset[dim] + box.shape[dim];
    if (stacks) {
      box.offset.insert(box.offset.begin(), number);
      box.shape.insert(box.shape.begin(), 1);
    }
    weight.parts.push_back({index, std::move(box), Dims(first.shape.size())});
  }
  if (stacks)
    weight.shape.insert(weight.shape.begin(), static_cast<int64_t>(weight.parts.size() / kinds));
  return weight;
}

void AddSplit(const ModuleWeight& whole, const Application& found, std::vector<ModuleWeight>& out) {
  const auto dim = static_cast<size_t>(found.rule->dim);
  const int64_t count = std::ssize(found.rule->to);
  if (dim >= whole.shape.size() || whole.shape[dim] % count != 0) return out.push_back(whole);
  for (int64_t i = 0; i < count; ++i) {
    ModuleWeight& weight = out.emplace_back(whole);
    weight.name = found.Result(i);
    weight.shape[dim] /= count;
    weight.parts[0].box = WholeBox(weight.shape);
    weight.parts[0].offset[dim] = i * weight.shape[dim];
  }
}

// Returns the weights that a loaded module has for `stored`, which are whole tensors under their
// stored names.
std::vector<ModuleWeight> InModules(std::vector<ModuleWeight> stored,
                                    std::span<const TensorInfo> tensors,
                                    const LibraryNames& library) {
  std::vector<ModuleWeight> weights;
  std::map<std::string, Fusion> fusions;
  for (ModuleWeight& weight : stored) {
    const std::optional<Application> found = Respell(weight.name, library);
    if (!found) {
      weights.push_back(std::move(weight));
    } else if (found->rule->how == How::kSplit) {
      AddSplit(weight, *found, weights);
    } else if (found->rule->how == How::kTranspose) {
      if (found->Result() != weight.name) SwapLastDimensions(weight);
      weight.name = found->Result();
      weights.push_back(std::move(weight));
    } else {
      Fusion& fusion = fusions[found->Result()];
      if (fusion.rule == nullptr) fusion.rule = found->rule;
      const std::pair key(ParseDecimal(found->group).value_or(0), found->pattern);
      if (fusion.rule != found->rule || !fusion.members.emplace(key, weight.parts[0].tensor).second)
        weights.push_back(std::move(weight));
    }
  }
  for (const auto& [name, fusion] : fusions) {
    if (std::optional<ModuleWeight> weight = Fuse(name, fusion, tensors)) {
      weights.push_back(std::move(*weight));
      continue;
    }
    for (const auto& [key, index] : fusion.members) weights.push_back(AsStored(tensors, index));
  }
  return weights;
}

using WeightKey = std::function<std::string_view(const ModuleWeight&)>;

// Moves the weights whose keys are equal from the two lists of `pairs` to `pairs.both`.
void PairBy(const WeightKey& key_a, const WeightKey& key_b, WeightPairs& pairs) {
  std::map<std::string, size_t, std::less<>> places;
  for (size_t i = 0; i < pairs.only_b.size(); ++i) places.emplace(key_b(pairs.only_b[i]), i);
  std::vector<bool> is_paired(pairs.only_b.size());
  for (ModuleWeight& weight : std::exchange(pairs.only_a, {})) {
    const auto place = places.find(key_a(weight));
    if (place == places.end() || is_paired[place->second]) {
      pairs.only_a.push_back(std::move(weight));
      continue;
    }
    is_paired[place->second] = true;
    pairs.both.emplace_back(std::move(weight), std::move(pairs.only_b[place->second]));
  }
  std::vector<ModuleWeight> rest = std::exchange(pairs.only_b, {});
  for (size_t i = 0; i < rest.size(); ++i) {
    if (!is_paired[i]) pairs.only_b.push_back(std::move(rest[i]));
  }
}

}  // namespace

WeightPairs PairWeights(std::span<const TensorInfo> a, std::span<const TensorInfo> b,
                        const LibraryNames& library) {
  WeightPairs pairs;
  for (size_t i = 0; i < a.size(); ++i) pairs.only_a.push_back(AsStored(a, i));
  for (size_t i = 0; i < b.size(); ++i) pairs.only_b.push_back(AsStored(b, i));
  const WeightKey name = [](const ModuleWeight& each) -> std::string_view { return each.name; };
  const WeightKey bare = [&](const ModuleWeight& each) { return library.Bare(each.name); };
  PairBy(name, name, pairs);
  PairBy(bare, bare, pairs);

  pairs.only_a = InModules(std::move(pairs.only_a), a, library);
  pairs.only_b = InModules(std::move(pairs.only_b), b, library);
  PairBy(bare, bare, pairs);
  // A renaming may spoil a name that already is the one in the module. transformers then keeps the
  // stored name, so stored names are tried too.
  const auto stored_in = [&](std::span<const TensorInfo> tensors) -> WeightKey {
    return [&library, tensors](const ModuleWeight& each) {
      const TensorInfo& first = tensors[each.parts[0].tensor];
      return library.Bare(each.shape == first.shape ? first.name : each.name);
    };
  };
  PairBy(stored_in(a), bare, pairs);
  PairBy(bare, stored_in(b), pairs);

  for (auto& [x, y] : pairs.both) {
    if (x.shape == y.shape || y.parts.size() != 1 || y.is_transposed) continue;
    std::string respelled = y.name;
    const std::optional<Application> found = Respell(respelled, library);
    if (found && found->rule->how == How::kTranspose && found->Result() == respelled)
      SwapLastDimensions(y);
  }
  return pairs;
}

std::string ModuleNameOf(const std::string& name, const LibraryNames& library) {
  std::string respelled = name;
  const std::optional<Application> found = Respell(respelled, library);
  return found ? found->Result() : respelled;
}

}  // namespace shardkeep
