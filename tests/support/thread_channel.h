// A PeerChannel for ranks that are threads of one process.
#pragma once

#include <memory>
#include <stop_token>

#include "ckpt/dist/peer_channel.h"

namespace shardkeep::testing {

// What the threads of one channel share.
struct Switchboard;
std::shared_ptr<Switchboard> MakeSwitchboard(int count);

// Returns the channel of `rank`. A send never ends before its receive has been posted, so transfers
// in the wrong order time out. All ranks that fail give the first one's reason. The rank has gone
// once `ended` is requested.
std::unique_ptr<PeerChannel> MakeThreadChannel(std::shared_ptr<Switchboard> board, int rank,
                                               const std::stop_token& ended);

}  // namespace shardkeep::testing
