#include "ckpt/native/own_copies.h"

#include <map>
#include <vector>

namespace shardkeep {

CopyChoice ChoiceForLoad(const LoadOptions& options, const Group& group) {
  return {.rank = group.rank(),
          .rank_count = group.size(),
          .take_first = options.take_first,
          .rename = options.rename};
}

std::set<std::string> NamesWithoutOwnCopies(const ChosenCopies& source,
                                            std::span<const TensorRead> reads,
                                            const std::set<std::string>& objects,
                                            const Group& group) {
  constexpr uint64_t kRequested = 1;
  constexpr uint64_t kDoesNotFit = 2;
  std::map<std::string, std::vector<Box>> boxes;
  for (const TensorRead& read : reads) {
    const TensorInfo& tensor = source.tensors()[read.tensor];
    const std::string name = tensor.alias_of.value_or(tensor.name);
    if (source.table().tensors.contains(name)) boxes[name].push_back(read.piece.box);
  }
  std::vector<uint64_t> flags;
  const auto add = [&](bool is_requested, bool fits) {
    flags.push_back((is_requested ? kRequested : 0) | (fits ? 0 : kDoesNotFit));
  };
  for (const auto& [name, differing] : source.table().tensors) {
    const std::vector<Box>& wanted = boxes[name];
    add(!wanted.empty(), source.HeldExactly(name, wanted));
  }
  for (const auto& [name, holders] : source.table().objects) {
    add(objects.contains(name), objects.contains(name) == source.Held(name));
  }
  group.AllReduce(flags, Reduction::kOr);

  const std::vector<std::string> names = source.table().Names();
  std::set<std::string> without_own;
  group.OnAll([&] {
    for (size_t i = 0; i < names.size(); ++i) {
      if (flags[i] != (kRequested | kDoesNotFit)) continue;
      if (!source.MayTakeFirst(names[i])) source.Refuse(names[i]);
      without_own.insert(names[i]);
    }
  });
  return without_own;
}

}  // namespace shardkeep
