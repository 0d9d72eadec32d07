#include "ckpt/save.h"

#include "ckpt/native/state_writer.h"

namespace shardkeep {

SaveReport Save(const StateDict& state, const std::string& path, const Context& context,
                const SaveOptions& options) {
  return StateWriter().Save(state, path, context, options);
}

}  // namespace shardkeep
