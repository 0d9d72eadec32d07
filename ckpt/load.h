#pragma once

#include <string>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/load_options.h"
#include "ckpt/model/source.h"
#include "ckpt/model/state_dict.h"

namespace shardkeep {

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
