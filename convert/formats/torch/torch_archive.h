// Lays out archives as torch.save does, for every format that is made of them.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "convert/containers/torch/nesting.h"
#include "convert/containers/zip/zip_writer.h"

namespace shardkeep {

// `root` and `trusted` are as for TorchSaveFile. `extras` are further entries.
ZipPlan PlanTorchArchive(const Source& source, const Value& root,
                         const std::set<std::string>& trusted, std::vector<ZipItem> extras = {});

// Of a bare tensor that holds `box` of one of the source's.
ZipPlan PlanTensorArchive(const Source& source, size_t tensor, const Box& box);

// The names of all tensors and objects, except the files that come with a model. Throws Error
// (kInvalidArgument) if a tensor and an object share one.
Nesting NestPickled(const Source& source);

// Reads an object that is to be pickled. Throws Error (kUnsupported) if it is too large for that.
Value ReadForPickle(const Source& source, const std::string& name);

// Tells the user of objects that hold more than plain data. Does nothing if there are none.
void NoteStandIns(const std::vector<std::string>& names, const Context& context);

}  // namespace shardkeep
