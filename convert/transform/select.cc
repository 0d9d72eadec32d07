#include "convert/transform/select.h"

#include <algorithm>
#include <utility>

#include "ckpt/model/naming.h"
#include "convert/transform/derivation.h"
#include "convert/transform/name_search.h"

namespace shardkeep {
namespace {

bool IsSelected(const Selection& selection, const std::string& name, bool is_file) {
  return (selection.include.empty() || (is_file && selection.keep_files) ||
          MatchesAnyCopy(selection.include, name)) &&
         !MatchesAnyCopy(selection.exclude, name);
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

}  // namespace shardkeep
