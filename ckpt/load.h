// Loads a checkpoint into the memory that each rank describes, in any layout.
#pragma once

#include <string>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "ckpt/model/state_dict.h"

namespace shardkeep {

struct LoadOptions {
  // Whether missing and unexpected names are an error. If this is false, they are returned in the
  // LoadReport, and the memory of missing tensors is left as it is.
  bool strict = true;

  // `include` and `exclude` select a subset, by fnmatch patterns over the state's names. A name is
  // selected if `include` is empty or matches it, and `exclude` does not. Any other name is left as
  // it is, and is neither missing nor unexpected. With `strict`, each pattern of `include` must
  // load something.
  std::vector<std::string> include;
  std::vector<std::string> exclude;

  // Prefix changes that turn stored names into the state's names. Each name gets the first change
  // whose prefix it has.
  std::vector<PrefixChange> rename;

  // Whether F16, BF16, F32 and F64 may load into each other, rounding to nearest even. The load
  // throws if a finite value becomes infinite, which it learns only while reading.
  bool cast = false;

  // Patterns over the state's names, for values that differed between the ranks that saved them. If
  // the number of ranks or the layout has changed, the ranks cannot each get their own copy back.
  // They then all get the lowest rank's copy if a pattern matches, and an error otherwise.
  std::vector<std::string> take_first;

  // Returns whether `include` and `exclude` select `name`.
  bool Selects(const std::string& name) const;
};

// The names that a load could not match. The report is the same on all ranks, and its lists are
// sorted.
struct LoadReport {
  // The names that some rank requested, but that are not stored.
  std::vector<std::string> missing;
  // The stored names that no rank requested, although another name with the same first component
  // was requested. So asking only for "model.*" ignores "optimizer.*", but no weight is forgotten.
  // The names are given as stored, before `rename`.
  std::vector<std::string> unexpected;
};

// Fills the tensors and objects that `state` describes from `source`, whatever layout and number of
// ranks saved it. Memory that no piece describes is not touched. All ranks must call this together.
//
// Names, dtypes and shapes are checked on all ranks before any memory is written. Every byte from a
// native checkpoint is checked against its checksum. A failure throws the same Error on all ranks;
// if it came while reading, the pieces hold unspecified bytes. The options other than `take_first`
// may differ by rank; the load is strict if any rank asks for that.
LoadReport Load(StateDict& state, const Source& source, const Context& context = {},
                const LoadOptions& options = {});

// Loads `state` from the checkpoint that OpenCheckpoint finds at `path`, with the guarantees of the
// other overload. All ranks must call this together.
LoadReport Load(StateDict& state, const std::string& path, const Context& context = {},
                const LoadOptions& options = {});

// Returns the values that the saving ranks gave the per-rank object `name`, in the order of the
// ranks. Throws Error (kNotFound) unless all of them saved it. This call is not collective.
std::vector<Value> ReadPerRankObject(const Source& source, const std::string& name);

// Returns the index in `source.tensors()` of each saving rank's version of the per-rank tensor
// `name`, in the order of the ranks. Throws Error (kNotFound) unless all of them saved it.
std::vector<size_t> FindPerRankTensor(const Source& source, const std::string& name);

}  // namespace shardkeep
