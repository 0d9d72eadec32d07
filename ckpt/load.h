#pragma once

#include <string>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "ckpt/model/state_dict.h"

namespace shardkeep {

struct LoadOptions {
  // Whether missing and unexpected names are an error. If not, they are returned, and the memory of
  // missing tensors is left as it is.
  bool strict = true;

  // Loads a subset: fnmatch patterns over the state's names. A name is selected if `include` is
  // empty or has a match, and `exclude` has none. Any other is left as it is, and is neither
  // missing nor unexpected. With `strict`, each pattern of `include` must load something.
  std::vector<std::string> include;
  std::vector<std::string> exclude;

  // From stored names to the state's. Each name gets the first change whose prefix it has.
  std::vector<PrefixChange> rename;

  // Lets F16, BF16, F32 and F64 load into each other, rounding to nearest even. Tensors in which a
  // finite value becomes infinite get a note.
  bool cast = false;

  // Patterns over the state's names, for values that differed between the ranks that saved them.
  // Where the ranks cannot each get their own copy back, because their number or the layout has
  // changed, all get the lowest rank's. Without a matching pattern that is an error.
  std::vector<std::string> take_first;

  // By `include` and `exclude`.
  bool Selects(const std::string& name) const;
};

// The same on all ranks. The lists are sorted.
struct LoadReport {
  // Requested by some rank, but not stored.
  std::vector<std::string> missing;
  // Stored but requested by no rank, although another name with the same first component is. So
  // asking for "model.*" alone leaves "optimizer.*" out of account, but no weight is forgotten.
  // These are named as stored.
  std::vector<std::string> unexpected;
};

// Collective. Fills the pieces and objects that `state` describes, however the checkpoint was cut
// and on whatever number of ranks. Memory that no piece describes is not touched.
//
// Names, dtypes and shapes are checked on all ranks before any memory is written. Every byte from a
// native checkpoint is checked against its checksum. A failure throws the same Error on all ranks;
// if it came while reading, the pieces hold unspecified bytes. The options other than `take_first`
// may differ by rank; the load is strict if any rank asks for that.
LoadReport Load(StateDict& state, const Source& source, const Context& context = {},
                const LoadOptions& options = {});

// The same for what OpenCheckpoint finds at `path`.
LoadReport Load(StateDict& state, const std::string& path, const Context& context = {},
                const LoadOptions& options = {});

// The values that all saving ranks gave a per-rank object, by rank. Not collective.
std::vector<Value> ReadPerRankObject(const Source& source, const std::string& name);

// The places in `source.tensors()` of all saving ranks' versions of a per-rank tensor, by rank.
std::vector<size_t> FindPerRankTensor(const Source& source, const std::string& name);

}  // namespace shardkeep
