// A PeerChannel over Gloo. It is compiled only when Shardkeep is built with Gloo.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "ckpt/dist/deadline.h"
#include "ckpt/dist/gloo_link.h"
#include "ckpt/dist/host_watch.h"
#include "ckpt/dist/peer_channel.h"
#include "ckpt/dist/rendezvous.h"

namespace shardkeep {

// Connects this rank to `peers`, and returns the channel. The thread of `device` moves the bytes.
// `exchange` is called once, to deliver the ranks' addresses to each other. Throws a std::exception
// if connecting fails. All ranks must call this together.
std::unique_ptr<PeerChannel> ConnectGlooChannel(
    const GlooDevice& device, std::shared_ptr<const HostWatch> watch, int rank,
    std::vector<int> world_ranks, std::span<const int> peers,
    const std::function<RankMessages(const RankMessages&)>& exchange, const Deadline& deadline);

}  // namespace shardkeep
