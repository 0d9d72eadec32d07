// Exports a model that the ranks of a job hold in memory, with no checkpoint in between.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "ckpt/context.h"
#include "convert/convert.h"
#include "convert/live/block_writer.h"
#include "convert/live/live_source.h"

namespace shardkeep {

// What a live model tells about itself. All of it may be empty.
struct ModelFacts {
  struct Weight {
    std::string name;
    DType dtype = DType::kF32;
    Dims shape;
  };

  std::map<std::string, std::string> files;  // The contents of config.json and the like, by name.
  std::string architecture;                  // The name of the model's class.
  std::vector<Weight> weights;               // The class has these with this configuration.
  // The weight that the class puts in the place of each of these, if the files lack it.
  std::map<std::string, std::string> tied;
};

// Collective. Writes `options.format`, which must keep its weights in safetensors files, as Convert
// does, with the same checks, and with each rank writing its share. Only rank 0's `facts` count. Of
// `options`, those that choose among tensors or copies, translate names or bound memory have no
// effect.
ConvertReport ExportLive(const LiveTensors& tensors, ModelFacts facts, const std::string& path,
                         const BlockTransport& transport, const Context& context,
                         const ConvertOptions& options);

}  // namespace shardkeep
