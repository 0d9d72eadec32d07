// Which of a source's side files a conversion carries, and what it tells the user about them.
#pragma once

#include <span>
#include <string>

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "convert/convert.h"

namespace shardkeep {

// Returns `source` without the files that lie at `target`, which an earlier conversion into the
// source's directory has left. Names the entries of that directory that stay behind.
SourcePtr WithCarriedFiles(SourcePtr source, const std::string& target, const Context& context);

// This is for a format with no room for side files. Throws Error (kInvalidArgument) if some side
// files of `source` hold weights that the model needs, and `options` ask for the whole model.
void RequireRoomForModules(const Source& source, const ConvertOptions& options);

// Throws Error (kCorrupt) if a side file that the model needs is only a Git LFS pointer.
void RequireDownloadedFiles(const Source& source);

// Names the entries of `directory` that could be side files by their names, but are not in `taken`.
void NoteUnrelatedEntries(const std::string& directory, std::span<const std::string> taken,
                          const Context& context);

// Names the side files of `source` that no library is known to load. This is for directories that
// may hold more than a model, so that nothing leaves them unnoticed.
void NoteUnknownSideFiles(const Source& source, const Context& context);

// Returns the path of `other` relative to `directory`, or nothing unless it lies below it.
std::string PathInside(FileSystem& fs, const std::string& directory, const std::string& other);

// True if the relative `path` is `entry` or lies below it. False if `entry` is empty.
bool IsAtOrBelow(const std::string& path, const std::string& entry);

}  // namespace shardkeep
