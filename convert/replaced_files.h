// Which files of other tools' checkpoints an overwrite removes.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "ckpt/context.h"
#include "convert/export.h"
#include "convert/format.h"
#include "convert/target_plan.h"

namespace shardkeep {

// Records in `target` what becomes of `names`, the entries of its directory. Throws Error
// (kAlreadyExists) if what stays would be read in place of the new checkpoint.
void AddReplacedFiles(Target& target, Format format, const std::vector<std::string>& names,
                      const Source& incoming, std::span<const ExportFile> files,
                      const Context& context);

}  // namespace shardkeep
