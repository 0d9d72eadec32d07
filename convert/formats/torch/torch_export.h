#pragma once

#include <set>
#include <string>

#include "convert/containers/export_file.h"
#include "convert/containers/pickle/python.h"

namespace shardkeep {

// A file as torch.save would write it for `root`, in which Reference(i) stands for all of
// `source.tensors()[i]`. Tensors are streamed, and aliases share their storage. `trusted` is as in
// PickleOptions. The source is borrowed. Throws Error (kUnsupported) for a dtype that torch lacks.
ExportFile TorchSaveFile(std::string name, const Source& source, const Value& root,
                         const std::set<std::string>& trusted = {});

// All of `source` in one such file, nested as it once was.
ExportFile TorchExport(std::string name, const Source& source, const Context& context);

}  // namespace shardkeep
