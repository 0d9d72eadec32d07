// Lays out archives as torch.save does, for every format that is made of them.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "convert/containers/torch/nesting.h"
#include "convert/containers/zip/zip_writer.h"

namespace shardkeep {

// Returns the archive that torch.save would write for `root`, in which Reference(i) refers to
// `source.tensors()[i]`. `trusted` is as in PickleOptions, and `extras` are additional entries for
// the archive.
ZipPlan PlanTorchArchive(const Source& source, const Value& root,
                         const std::set<std::string>& trusted, std::vector<ZipItem> extras = {});

// Returns the archive that torch.save would write for the part `box` of `source.tensors()[tensor]`
// alone.
ZipPlan PlanTensorArchive(const Source& source, size_t tensor, const Box& box);

// Returns the nesting of all tensors and objects of `source`, except its side files. Throws Error
// (kInvalidArgument) if a tensor and an object have the same name.
Nesting NestPickled(const Source& source);

// Returns the object `name` of `source`, which is to be pickled. Throws Error (kUnsupported) if it
// is too large for that.
Value ReadForPickle(const Source& source, const std::string& name);

// Gives a note that the objects `names` are written with plain dicts in place of their classes.
// Does nothing if `names` is empty.
void NoteStandIns(const std::vector<std::string>& names, const Context& context);

}  // namespace shardkeep
