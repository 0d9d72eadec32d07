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

// Short messages, by the rank that each goes to or came from.
using RankMessages = std::map<int, std::string>;

// The first meeting of a job's ranks: each connects to rank 0 over TCP, for as long as it takes to
// tell each other where Gloo listens. Rank 0 listens on the launch's port. If torchrun's agent has
// that, it takes a free one and posts it in the agent's store. The ranks of another job are told
// apart, but nobody is authenticated.
//
// Throws Error: kTimeout if a rank is missing, leaves or loses its host, kInvalidArgument if the
// ranks contradict each other, kIo if rank 0 cannot listen. Rank 0 passes its error on to those who
// have come.
class Rendezvous {
 public:
  // Collective. Returns when all ranks have come.
  Rendezvous(Launch launch, const Deadline& deadline);

  // An address of this host that the other ranks can reach; loopback only if all came through it.
  const std::string& host() const { return host_; }

  // Collective. Delivers every rank's messages, and returns those to this rank.
  RankMessages Exchange(const RankMessages& messages);

  // Ends the rendezvous, and returns its connections for a HostWatch.
  std::vector<RankConnection> TakeConnections();

 private:
  void Host();
  void Admit(const Socket& listener, uint64_t token);
  void Visit();
  void CheckHosts() const;
  RankConnection FindHost() const;
  std::vector<RankMessages> Route(const RankMessages& messages) const;
  void AwaitApproval() const;
  void Dismiss(const Error& error) const;

  // Calls `talk` with the socket that leads to `rank`, and blames that rank if it throws.
  template <typename Talk>
  auto With(int rank, Talk talk) const;

  Launch launch_;
  Deadline deadline_;
  // These are indexed by rank. Rank 0 has one to each other rank, and they have one to rank 0.
  std::vector<RankConnection> peers_;
  std::string host_;
};

}  // namespace shardkeep
