// Plans files that torch.load reads.
#pragma once

#include <set>
#include <string>

#include "convert/containers/export_file.h"
#include "convert/containers/pickle/python.h"

namespace shardkeep {

// Returns the file that torch.save would write for `root`, in which Reference(i) refers to all of
// `source.tensors()[i]`. Tensors are streamed, and aliases share their storage. `trusted` is as in
// PickleOptions. `source` must outlive the writing. Throws Error (kUnsupported) for a dtype that
// PyTorch lacks.
ExportFile TorchSaveFile(std::string name, const Source& source, const Value& root,
                         const std::set<std::string>& trusted = {});

// Returns one torch.save file that holds all of `source`, nested as it was in Python. `source` must
// outlive the writing.
ExportFile TorchExport(std::string name, const Source& source, const Context& context);

}  // namespace shardkeep
