#include "convert/transform/select.h"

#include <algorithm>
#include <utility>

#include "ckpt/model/copy_table.h"
#include "ckpt/model/naming.h"
#include "ckpt/model/per_rank.h"
#include "convert/transform/derivation.h"

namespace shardkeep {
namespace {

// A pattern for a value also matches the names of its copies, and of each rank's own.
bool Matches(std::span<const std::string> patterns, const std::string& name) {
  return MatchesAnyGlob(patterns, name) ||
         (name.find('@') != std::string::npos &&
          MatchesAnyGlob(patterns, WithoutRank(std::string(WithoutCopyNumber(name)))));
}

bool IsSelected(const Selection& selection, const std::string& name, bool is_file) {
  return (selection.include.empty() || (is_file && selection.keep_files) ||
          Matches(selection.include, name)) &&
         !Matches(selection.exclude, name);
}

}  // namespace

SourcePtr Filter(SourcePtr source, const Selection& selection) {
  if (selection.empty()) return source;
  Derivation derivation(std::move(source));
  std::erase_if(derivation.tensors, [&](const auto& tensor) {
    return !IsSelected(selection, tensor.info.name, false);
  });
  std::erase_if(derivation.objects, [&](const auto& object) {
    return !IsSelected(selection, object.info.name, IsFileObject(object.info));
  });
  std::erase_if(derivation.left_out,
                [&](const std::string& name) { return !IsSelected(selection, name, false); });
  return std::move(derivation).Finish();
}

bool HasMatch(const Source& source, const std::string& pattern) {
  const auto matches = [&](const auto& entry) { return Matches({&pattern, 1}, entry.name); };
  return std::ranges::any_of(source.contents().left_out,
                             [&](const std::string& name) { return MatchesGlob(pattern, name); }) ||
         std::ranges::any_of(source.tensors(), matches) ||
         std::ranges::any_of(source.objects(), matches);
}

SourcePtr Rename(SourcePtr source, const std::vector<PrefixChange>& changes) {
  if (changes.empty()) return source;
  Derivation derivation(std::move(source));
  for (Derivation::Tensor& tensor : derivation.tensors) {
    tensor.info.name = WithChangedPrefix(tensor.info.name, changes);
  }
  for (Derivation::Object& object : derivation.objects) {
    if (!IsFileObject(object.info)) object.info.name = WithChangedPrefix(object.info.name, changes);
  }
  return std::move(derivation).Finish();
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
