#include "ckpt/load.h"

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/loading/loader.h"
#include "ckpt/model/naming.h"
#include "ckpt/model/per_rank.h"
#include "ckpt/open.h"

namespace shardkeep {
namespace {

template <typename Entry>
std::vector<std::string> PerRankNames(const Source& source, const std::vector<Entry>& entries,
                                      const std::string& name) {
  const std::optional<int64_t> count = SavingRanks(entries, name);
  if (!count || *count > std::ssize(entries)) {
    Fail(ErrorKind::kNotFound, "{}: {} was not saved per rank by all ranks.", source.path(),
         Quoted(name));
  }
  std::vector<std::string> names;
  names.reserve(*count);
  for (int rank = 0; rank < *count; ++rank) {
    names.push_back(PerRankName(name, rank, static_cast<int>(*count)));
  }
  return names;
}

}  // namespace

LoadReport Load(StateDict& state, const Source& source, const Context& context,
                const LoadOptions& options) {
  Loader loader(state, source, context, options);
  loader.Read();
  return loader.report();
}

LoadReport Load(StateDict& state, const std::string& path, const Context& context,
                const LoadOptions& options) {
  return Load(state, *OpenCheckpoint(path, context), context, options);
}

std::vector<Value> ReadPerRankObject(const Source& source, const std::string& name) {
  std::vector<Value> values;
  for (const std::string& stored : PerRankNames(source, source.objects(), name)) {
    values.push_back(source.ReadObject(stored));
  }
  return values;
}

std::vector<size_t> FindPerRankTensor(const Source& source, const std::string& name) {
  std::vector<size_t> indices;
  for (const std::string& stored : PerRankNames(source, source.tensors(), name)) {
    indices.push_back(source.TensorIndex(stored));
  }
  return indices;
}

bool LoadOptions::Selects(const std::string& name) const {
  return (include.empty() || MatchesAnyGlob(include, name)) && !MatchesAnyGlob(exclude, name);
}

}  // namespace shardkeep
