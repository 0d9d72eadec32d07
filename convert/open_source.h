#pragma once

#include <string>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep {

struct OpenOptions {
  // If the newest finished step of a native run is damaged, open the latest complete one, with a
  // note.
  bool accept_older_step = false;
  // Note a checkpoint of another format in the same directory, which is not the one that is opened.
  bool note_other_formats = true;
};

// Collective. Opens a checkpoint of any supported format, recognised by its contents: a file, a
// checkpoint's directory, or the newest finished step of a run. docs/converting.md lists the
// formats. Throws Error: kCorrupt if it is one of those but damaged, and another kind, with advice,
// if it is not. What is only a part of a checkpoint says so in `Contents::partiality`.
SourcePtr OpenSource(const std::string& path, const Context& context = {},
                     const OpenOptions& options = {});

}  // namespace shardkeep
