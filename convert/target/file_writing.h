// Writes the files that a format has planned, with the ranks sharing the work.
#pragma once

#include <span>
#include <string>

#include "convert/containers/export_file.h"

namespace shardkeep {

// Collective. The ranks share the files, and write them into `directory`.
void WriteExportFiles(const Source& source, std::span<const ExportFile> files,
                      const std::string& directory, int64_t max_memory_bytes,
                      const Context& context);

}  // namespace shardkeep
