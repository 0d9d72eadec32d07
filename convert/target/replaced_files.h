// Decides which old files an overwrite of a directory deletes.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "convert/formats/driver.h"
#include "convert/target/target_plan.h"

namespace shardkeep {

// Asks each format which of `names`, the entries of the target's directory, must go to make way for
// `incoming`, which will be written as `files` in `format`. Records the answer in `target`, and
// returns whether an old checkpoint is among those entries. Throws Error (kAlreadyExists) if what
// stays would be read in place of the new checkpoint, or has the name of a new file.
bool AddReplacedFiles(Target& target, Format format, const std::vector<std::string>& names,
                      const Source& incoming, std::span<const ExportFile> files,
                      const Context& context);

}  // namespace shardkeep
