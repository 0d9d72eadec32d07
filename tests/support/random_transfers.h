// A property test for any PeerChannel.
#pragma once

#include "ckpt/dist/peer_channel.h"

namespace shardkeep::testing {

// Runs rounds of seeded transfers between random pairs of ranks. A pair has none or several, of
// zero bytes to about a mebibyte each. Returns false if this rank received a wrong byte. All ranks
// must call this together.
bool RandomTransfersArrive(PeerChannel& channel, int seed, Timeout timeout);

}  // namespace shardkeep::testing
