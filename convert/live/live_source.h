// The tensors that the ranks of a job hold in memory between them, as a Source.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <set>
#include <string>

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "ckpt/model/state_dict.h"

namespace shardkeep {

// One rank's share of a model.
struct LiveTensors {
  // Borrowed. It has no aliases, objects or per-rank tensors. Replicas are Replicas::kKeepAll if
  // they must be equal, and otherwise Replicas::kTakeFirst.
  const StateDict* state = nullptr;

  // The memory of these tensors is out of reach, as on a device, so their pieces give only boxes.
  std::set<std::string> fetched;
  // Fills `wanted` from the piece of such a tensor that has this number. `wanted.box` counts from
  // the start of that piece. It is called from any thread, for a few MiB at most.
  std::function<void(const std::string& name, size_t piece, const Piece& wanted)> fetch;
};

// Collective. Checks that the ranks' pieces cover each tensor, gives each piece to one of its
// holders, and computes every tensor's digest where its pieces lie. `files` become the Source's
// side files, and `label` stands in the place of its path.
//
// PlacesOf tells all pieces of a tensor, with the rank that can read each as its `file`. It throws
// Error (kInvalidArgument) if the tensor's replicas differ. Reading another rank's piece throws
// Error (kUnsupported). The Source borrows `tensors`.
SourcePtr OpenLiveTensors(const LiveTensors& tensors, std::map<std::string, std::string> files,
                          const std::string& label, const Context& context);

}  // namespace shardkeep
