// Present when Shardkeep is built with Gloo.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "ckpt/dist/deadline.h"
#include "ckpt/dist/gloo_link.h"
#include "ckpt/dist/host_watch.h"
#include "ckpt/dist/peer_channel.h"
#include "ckpt/dist/rendezvous.h"

namespace shardkeep {

// Collective. Connects every two ranks; the device's thread moves the bytes. `exchange` is called
// once, and delivers messages between the ranks. Throws some std::exception if that fails.
std::unique_ptr<PeerChannel> ConnectGlooChannel(
    const GlooDevice& device, std::shared_ptr<const HostWatch> watch, int rank,
    std::vector<int> world_ranks, const std::function<RankMessages(const RankMessages&)>& exchange,
    const Deadline& deadline);

}  // namespace shardkeep
