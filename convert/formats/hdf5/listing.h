// Naming what a survey found. Pure: no I/O.
#pragma once

#include <cstddef>
#include <map>
#include <string>

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "convert/formats/hdf5/survey.h"

namespace shardkeep {

struct Hdf5Listing {
  // An object is in memory, or else in the file.
  struct Object {
    std::string stored;
    int64_t offset = 0;  // Among the survey's `object_bytes`.
  };

  Contents contents;                     // Its tensors, objects and metadata.
  std::map<std::string, size_t> arrays;  // Of the survey, by tensor.
  std::map<std::string, Object> objects;
};

// Takes the survey's objects, names its arrays, and notes what is left out.
Hdf5Listing ListHdf5(Hdf5Survey& survey, const std::string& path, const Context& context);

}  // namespace shardkeep
