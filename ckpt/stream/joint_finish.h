// Completes the checks of what several ranks have read from one source.
#pragma once

#include "ckpt/dist/group.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// Does what Source::FinishReads does, on all ranks. Where a checksum covers a whole record, the
// ranks combine their parts of it, so that none has to read what another has. All ranks must call
// this together, with sources of the same checkpoint.
void FinishReadsTogether(const Source& source, const ReadOptions& options, const Group& group);

}  // namespace shardkeep
