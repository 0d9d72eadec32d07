#include "ckpt/load_options.h"

namespace shardkeep {

bool LoadOptions::Selects(const std::string& name) const {
  return (include.empty() || MatchesAnyGlob(include, name)) && !MatchesAnyGlob(exclude, name);
}

}  // namespace shardkeep
