// Opens the connections that a HostWatch keeps, one beside each link of the job's first RankTree.
#pragma once

#include <functional>

#include "ckpt/dist/deadline.h"
#include "ckpt/dist/host_watch.h"
#include "ckpt/dist/rendezvous.h"

namespace shardkeep {

// Returns `exchange(addresses)`, where `addresses` are those of the Gloo links from `rank` to its
// parent and its children. On the way it connects to those ranks, and starts `watch`. A parent that
// listens on loopback has its children on its own host, and they need no such connection. Throws
// Error (kTimeout) if a rank cannot be reached. All ranks must call this together.
RankMessages ExchangeAndWatch(int rank, RankMessages addresses,
                              const std::function<RankMessages(const RankMessages&)>& exchange,
                              HostWatch& watch, const Deadline& deadline);

}  // namespace shardkeep
