#pragma once

#include "ckpt/dist/peer_channel.h"

namespace shardkeep::testing {

// Collective. Rounds of seeded transfers between random pairs: none or several for a pair, of zero
// bytes to about a mebibyte. False if this rank received a wrong byte.
bool RandomTransfersArrive(PeerChannel& channel, int seed, Timeout timeout);

}  // namespace shardkeep::testing
