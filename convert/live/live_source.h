// Presents the tensors that the ranks of a job hold in memory as one Source.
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
  // This rank's tensors, which are borrowed. The state must have no aliases, objects or per-rank
  // tensors. A tensor has Replicas::kKeepAll if its replicas must be equal, and otherwise
  // Replicas::kTakeFirst.
  const StateDict* state = nullptr;

  // The names of the tensors whose memory cannot be read directly, as on a GPU. Their pieces in
  // `state` give only boxes, and their bytes come from `fetch`.
  std::set<std::string> fetched;
  // Fills `wanted` from the piece with the index `piece` of the tensor `name`, which is in
  // `fetched`. `wanted.box` counts from the start of that piece. This is called from any thread,
  // for a few MiB at most.
  std::function<void(const std::string& name, size_t piece, const Piece& wanted)> fetch;
};

// Returns a Source over the tensors of all ranks, which borrows `tensors`. It checks that the
// ranks' pieces cover each tensor, gives each piece to one of its holders, and computes every
// tensor's digest where its pieces lie. `files` become the Source's side files, and `label` serves
// as its path. All ranks must call this together.
//
// The Source's PlacesOf returns all pieces of a tensor, with the rank that can read each as its
// `file`, and throws Error (kInvalidArgument) if the tensor's replicas differ. Reading another
// rank's piece throws Error (kUnsupported).
SourcePtr OpenLiveTensors(const LiveTensors& tensors, std::map<std::string, std::string> files,
                          const std::string& label, const Context& context);

}  // namespace shardkeep
