// Writes the files that a format has planned, with the ranks sharing the work.
#pragma once

#include <span>
#include <string>

#include "convert/containers/export_file.h"

namespace shardkeep {

// Writes `files`, which read from `source`, into `directory`, which rank 0 has made. Each rank
// writes some of them within `max_memory_bytes`. Returns once rank 0 sees them all. All ranks must
// call this together.
void WriteExportFiles(const Source& source, std::span<const ExportFile> files,
                      const std::string& directory, int64_t max_memory_bytes,
                      const Context& context);

}  // namespace shardkeep
