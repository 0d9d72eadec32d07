// Names the datasets and attributes that SurveyHdf5 found as tensors and objects. It does no I/O.
#pragma once

#include <cstddef>
#include <map>
#include <string>

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "convert/formats/hdf5/survey.h"

namespace shardkeep {

struct Hdf5Listing {
  // An object's bytes are in `stored`, or in the file if `stored` is empty.
  struct Object {
    std::string stored;
    int64_t offset = 0;  // The object's offset within the survey's `object_bytes`.
  };

  Contents contents;  // The file's tensors, objects and metadata.
  // Maps each tensor's name to its index in the survey's `arrays`.
  std::map<std::string, size_t> arrays;
  std::map<std::string, Object> objects;
};

// Returns the listing of the file at `path`. It moves the objects' bytes out of `survey`, sets the
// tensor names of its arrays, and gives a note on whatever is left out.
Hdf5Listing ListHdf5(Hdf5Survey& survey, const std::string& path, const Context& context);

}  // namespace shardkeep
