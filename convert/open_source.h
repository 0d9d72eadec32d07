// Opens a checkpoint of any supported format for reading.
#pragma once

#include <string>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep {

struct OpenOptions {
  // If true, and the newest finished step of a native run is damaged, the latest complete step is
  // opened with a note. Otherwise that damage is an error.
  bool accept_older_step = false;
  // If true, the user gets a note when the directory also holds a checkpoint of another format than
  // the one that is opened.
  bool note_other_formats = true;
};

// Opens the checkpoint at `path`, whose format is recognized by its contents. `path` is a file, a
// checkpoint's directory, or a run, whose latest step is then opened. docs/converting.md lists the
// formats. All ranks must call this together.
//
// Throws Error (kCorrupt) if the checkpoint is damaged, and an Error of another kind, with advice,
// if `path` is no checkpoint. A file that is only a part of a checkpoint opens, and says so in
// `Contents::partiality`.
SourcePtr OpenSource(const std::string& path, const Context& context = {},
                     const OpenOptions& options = {});

}  // namespace shardkeep
