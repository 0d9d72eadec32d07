#include "ckpt/native/own_copies.h"

#include <map>
#include <vector>

namespace shardkeep {
namespace {

// These flags say what some rank does about a value that has several copies.
constexpr uint64_t kRequested = 1;
constexpr uint64_t kAsksForAnother = 2;
constexpr uint64_t kLeavesOwnOut = 4;

// Returns whether each requested tensor is cut over the ranks as it was when saved. All ranks must
// call this together.
bool IsLayoutAsSaved(const ChosenCopies& source, std::span<const TensorRead> reads,
                     const Group& group) {
  const size_t count = source.tensors().size();
  std::vector<uint64_t> sums(2 * count);
  const std::span<uint64_t> layouts = std::span(sums).first(count);
  const std::span<uint64_t> requests = std::span(sums).last(count);
  for (const auto& [tensor, piece] : reads) {
    layouts[tensor] += LayoutTerm(group.rank(), piece.box, source.tensors()[tensor].shape);
    ++requests[tensor];
  }
  group.AllReduce(sums, Reduction::kSum);
  for (size_t tensor = 0; tensor < count; ++tensor) {
    if (requests[tensor] > 0 && layouts[tensor] != source.SavedLayout(tensor)) return false;
  }
  return true;
}

}  // namespace

CopyChoice ChoiceForLoad(const LoadOptions& options, const Group& group) {
  return {.rank = group.rank(),
          .rank_count = group.size(),
          .take_first = options.take_first,
          .rename = options.rename};
}

std::set<std::string> NamesWithoutOwnCopies(const ChosenCopies& source,
                                            std::span<const TensorRead> reads,
                                            const std::set<std::string>& objects, bool is_strict,
                                            const Group& group) {
  std::map<std::string, std::vector<Box>> boxes;
  for (const TensorRead& read : reads) {
    const TensorInfo& tensor = source.tensors()[read.tensor];
    const std::string name = tensor.alias_of.value_or(tensor.name);
    if (source.table().tensors.contains(name)) boxes[name].push_back(read.piece.box);
  }
  std::vector<uint64_t> flags;
  const auto add = [&](bool is_requested, bool fits) {
    const uint64_t if_unfit = is_requested ? kAsksForAnother : kLeavesOwnOut;
    flags.push_back((is_requested ? kRequested : 0) | (fits ? 0 : if_unfit));
  };
  for (const auto& [name, differing] : source.table().tensors) {
    const std::vector<Box>& wanted = boxes[name];
    add(!wanted.empty(), source.HeldExactly(name, wanted));
  }
  for (const auto& [name, holders] : source.table().objects) {
    add(objects.contains(name), objects.contains(name) == source.Held(name));
  }
  group.AllReduce(flags, Reduction::kOr);
  const bool is_same_layout = IsLayoutAsSaved(source, reads, group);

  const std::vector<std::string> names = source.table().Names();
  std::set<std::string> without_own;
  group.OnAll([&] {
    std::vector<std::string> refused;
    for (size_t i = 0; i < names.size(); ++i) {
      if ((flags[i] & kRequested) == 0) continue;
      const bool has_no_own = !is_same_layout || (flags[i] & kAsksForAnother) != 0;
      const bool loses_a_copy = is_strict && (flags[i] & kLeavesOwnOut) != 0;
      if ((has_no_own || loses_a_copy) && !source.MayTakeFirst(names[i]))
        refused.push_back(names[i]);
      if (has_no_own) without_own.insert(names[i]);
    }
    if (!refused.empty()) source.Refuse(refused);
  });
  return without_own;
}

}  // namespace shardkeep
