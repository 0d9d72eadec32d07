// Lets the ranks of a job find each other, before Gloo can connect them.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "ckpt/base/error.h"
#include "ckpt/dist/deadline.h"
#include "ckpt/dist/host_watch.h"
#include "ckpt/dist/launcher.h"
#include "ckpt/dist/socket.h"

namespace shardkeep {

// Short messages, keyed by the rank that each goes to or came from.
using RankMessages = std::map<int, std::string>;

// The first meeting of a job's ranks: each connects to rank 0 over TCP, for as long as it takes to
// tell each other where Gloo listens. Rank 0 listens on the launch's port. If torchrun's agent has
// that port, rank 0 takes a free one and posts it in the agent's store. The ranks of another job
// are told apart, but nobody is authenticated.
//
// Throws Error: kTimeout if a rank is missing, leaves or loses its host, kInvalidArgument if the
// ranks contradict each other, kIo if rank 0 cannot listen or may not open a socket for each rank.
// Rank 0 passes its error on to the ranks that have joined.
class Rendezvous {
 public:
  // Returns when all ranks have joined. All ranks must call this together.
  Rendezvous(Launch launch, const Deadline& deadline);

  // Returns an address of this host that the other ranks can reach. It is a loopback address only
  // if all ranks connected through loopback.
  const std::string& host() const { return host_; }

  // Delivers every rank's `messages`, and returns those that are addressed to this rank. All ranks
  // must call this together.
  RankMessages Exchange(const RankMessages& messages);

  // Makes the other ranks' Exchange throw `error`, unless this rank has called Exchange already.
  void Withdraw(const Error& error) const;

 private:
  void Host();
  void RefuseAll(const Socket& listener, uint64_t token, const Error& error) const;
  void Admit(const Socket& listener, uint64_t token);
  void Visit();
  void CheckHosts() const;
  RankConnection FindHost() const;
  std::vector<RankMessages> Route(const RankMessages& messages) const;
  void AwaitApproval(int rank) const;
  void Dismiss(const Error& error) const;

  // Calls `talk` with the socket that leads to `rank`, and blames that rank if it throws.
  template <typename Talk>
  auto With(int rank, Talk talk) const;

  Launch launch_;
  Deadline deadline_;
  // The connections, indexed by rank. Rank 0 has one to each other rank, and each of those has one
  // to rank 0.
  std::vector<RankConnection> peers_;
  std::string host_;
  bool has_exchanged_ = false;
};

}  // namespace shardkeep
