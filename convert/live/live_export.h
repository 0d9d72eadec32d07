// Exports a model that the ranks of a job hold in memory, with no checkpoint in between.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "ckpt/context.h"
#include "convert/convert.h"
#include "convert/live/live_source.h"

namespace shardkeep {

// What a model in memory says about itself. Every field may be empty.
struct ModelFacts {
  struct Weight {
    std::string name;
    DType dtype = DType::kF32;
    Dims shape;
  };

  std::map<std::string, std::string> files;  // The contents of config.json and the like, by name.
  std::string architecture;                  // The name of the model's class.
  std::vector<Weight> weights;  // The weights that the model's class has with this configuration.
  // Maps each tied weight to its original, which the class uses if the files lack the tied one.
  std::map<std::string, std::string> tied;
};

// Writes the model in `tensors` to `path` as Convert would, with the same checks, and with each
// rank writing its share. `options.format` must be set, and Error (kUnsupported) is thrown unless
// that format keeps its weights in safetensors files. The options that choose among tensors or
// copies, translate names or bound memory have no effect. Only rank 0's `facts` are used. All ranks
// must call this together.
ConvertReport ExportLive(const LiveTensors& tensors, ModelFacts facts, const std::string& path,
                         const Context& context, const ConvertOptions& options);

}  // namespace shardkeep
