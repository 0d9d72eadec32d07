// Decides which old files an overwrite of a directory deletes.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "convert/formats/driver.h"
#include "convert/target/target_plan.h"

namespace shardkeep {

// Asks each format which of `names`, the entries of the target's directory, make way for a new
// checkpoint in `format`, and records that in `target`. Returns whether a checkpoint is among them.
// Throws Error (kAlreadyExists) if what stays would be read in place of the new checkpoint.
bool AddReplacedFiles(Target& target, Format format, const std::vector<std::string>& names,
                      const Source& incoming, std::span<const ExportFile> files,
                      const Context& context);

}  // namespace shardkeep
