#include "ckpt/context.h"

#include <cstdio>

namespace shardkeep {

void Context::Note(const std::string& message) const {
  if (group().rank() != 0) return;
  if (on_note) {
    on_note(message);
  } else {
    std::fputs(("shardkeep: " + message + "\n").c_str(), stderr);
  }
}

}  // namespace shardkeep
