// Which of a source's companions a conversion carries, and what it tells the user about them.
#pragma once

#include <span>
#include <string>

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "convert/convert_options.h"

namespace shardkeep {

// Returns `source` without the files that lie at `target`, which an earlier conversion into the
// source's directory has left. Names the entries of that directory that stay behind.
SourcePtr WithCarriedFiles(SourcePtr source, const std::string& target, const Context& context);

// Throws Error (kInvalidArgument) if `format` has no room for files, although some companions of
// `source` hold weights that the model needs and `options` ask for the whole model.
void RequireRoomForModules(const Source& source, Format format, const ConvertOptions& options);

// Throws Error (kCorrupt) if a companion that the model needs is only a Git LFS pointer.
void RequireDownloadedFiles(const Source& source);

// Names the entries of `directory` that could be companions by their names, but are not in `taken`.
void NoteUnrelatedEntries(const std::string& directory, std::span<const std::string> taken,
                          const Context& context);

// Names the companions of `source` that no library is known to load. This is for directories that
// may hold more than a model, so that nothing leaves them unnoticed.
void NoteUnknownCompanions(const Source& source, const Context& context);

// Returns the path of `other` relative to `directory`, or nothing unless it lies below it.
std::string PathInside(FileSystem& fs, const std::string& directory, const std::string& other);

// True if the relative `path` is `entry` or lies below it. False if `entry` is empty.
bool IsAtOrBelow(const std::string& path, const std::string& entry);

}  // namespace shardkeep
