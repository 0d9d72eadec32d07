#include "convert/transform/name_search.h"

#include <algorithm>

#include "ckpt/model/copy_table.h"
#include "ckpt/model/naming.h"
#include "ckpt/model/per_rank.h"

namespace shardkeep {

bool MatchesAnyCopy(std::span<const std::string> patterns, const std::string& name) {
  return MatchesAnyGlob(patterns, name) ||
         (name.find('@') != std::string::npos &&
          MatchesAnyGlob(patterns, WithoutRank(std::string(WithoutCopyNumber(name)))));
}

bool HasMatch(const Source& source, const std::string& pattern) {
  const auto matches = [&](const auto& entry) { return MatchesAnyCopy({&pattern, 1}, entry.name); };
  return std::ranges::any_of(source.contents().left_out,
                             [&](const std::string& name) { return MatchesGlob(pattern, name); }) ||
         std::ranges::any_of(source.tensors(), matches) ||
         std::ranges::any_of(source.objects(), matches);
}

bool HasPrefix(const Source& source, const std::string& prefix) {
  return std::ranges::any_of(
             source.tensors(),
             [&](const TensorInfo& tensor) { return tensor.name.starts_with(prefix); }) ||
         std::ranges::any_of(source.objects(), [&](const ObjectInfo& object) {
           return !IsFileObject(object) && object.name.starts_with(prefix);
         });
}

}  // namespace shardkeep
