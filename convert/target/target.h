// What may be done to whatever is already at the destination of a conversion.
#pragma once

#include <functional>
#include <span>
#include <string>

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "convert/containers/export_file.h"
#include "convert/formats/format.h"
#include "convert/target/target_plan.h"

namespace shardkeep {

// Changes nothing. Throws Error (kAlreadyExists) if the path is taken and `overwrite` is not set,
// or if what is there is no checkpoint that `format` can replace. An empty directory, or one with
// only an unfinished save, is not taken. `files` are those of an export.
Target ExamineTarget(const std::string& path, Format format, bool overwrite, const Source& incoming,
                     const Context& context, std::span<const ExportFile> files = {});

// The name under which to write a single file into the stage.
inline constexpr const char* kStagedFileName = "export";

// Collective, for a target that only rank 0 needs to have examined. Has all ranks `write` into a
// stage, and then puts that in place.
void WriteAndPublish(const Target& target, const Context& context,
                     const std::function<void(const std::string& directory)>& write);

}  // namespace shardkeep
