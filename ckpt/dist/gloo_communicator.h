// A Communicator over Gloo, for Python and for jobs under torchrun or srun. It is compiled only
// when Shardkeep is built with Gloo.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "ckpt/dist/communicator.h"
#include "ckpt/dist/deadline.h"
#include "ckpt/dist/launcher.h"
#include "ckpt/dist/rendezvous.h"

namespace shardkeep {

// When a rank exits or hangs, the others' calls throw Error (kTimeout) and name it, by its rank in
// the first communicator. What Split, Duplicate and OpenChannel return has connections of its own:
// it may be used by another thread, outlive its parent and fail apart from it. When a host
// vanishes, all of them fail and name it. No destructor waits for another rank.
class GlooRanks : public Communicator {
 public:
  // Makes all further calls fail with the message and the remedies of `reason`, on all ranks.
  virtual void Abandon(const Error& reason) = 0;
};

// Connects two or more ranks that have found each other. Of `launch`, it uses the rank, the size,
// the interface and the host's time-out. Without an interface, this rank listens on the address
// `host`. `exchange` is called once. It must deliver a message to each of at most nine ranks, and
// return theirs. All ranks must call this together.
//
// Throws Error: kIo or kUnsupported if this rank cannot listen, of which the caller must tell the
// others, and kTimeout if a rank cannot be reached.
std::unique_ptr<GlooRanks> ConnectGlooRanks(
    const Launch& launch, const std::string& host,
    const std::function<RankMessages(const RankMessages&)>& exchange, const Deadline& deadline);

// Lets the ranks of `launch` find each other, and connects them. It has an address and a port
// unless there is only one rank. Throws Error (kTimeout) if some do not come in time. All ranks
// must call this together.
std::unique_ptr<Communicator> StartGlooWorld(const Launch& launch, Timeout timeout);

}  // namespace shardkeep
