#pragma once

#include <map>
#include <string>
#include <vector>

#include "ckpt/base/error.h"
#include "ckpt/dist/deadline.h"
#include "ckpt/dist/launcher.h"
#include "ckpt/dist/socket.h"

namespace shardkeep {

// Short messages, by the rank that each goes to or came from.
using Letters = std::map<int, std::string>;

// The first meeting of a job's ranks: each connects to rank 0 over TCP, for as long as it takes to
// tell each other where Gloo listens. Rank 0 listens on the launch's port. If torchrun's agent has
// that, it takes a free one and posts it in the agent's store. The ranks of another job are told
// apart, but nobody is authenticated.
//
// Throws Error: kTimeout if a rank is missing or leaves, kInvalidArgument if the ranks contradict
// each other, kIo if rank 0 cannot listen. Rank 0 passes its error on to those who have come.
class Rendezvous {
 public:
  // Collective. Returns when all ranks have come.
  Rendezvous(Launch launch, const Deadline& deadline);

  // An address of this host that the other ranks can reach; loopback only if all came through it.
  const std::string& host() const { return host_; }

  // Collective. Delivers every rank's letters, and returns those to this rank.
  Letters Exchange(const Letters& letters);

 private:
  void Host();
  void Admit(const Socket& listener, uint64_t token);
  void Visit();
  Socket FindHost() const;
  Letters Route(const Letters& letters) const;
  void AwaitApproval() const;
  void Dismiss(const Error& error) const;

  Launch launch_;
  Deadline deadline_;
  std::vector<Socket> peers_;  // By rank: all others on rank 0, and only rank 0 on the others.
  std::string host_;
};

}  // namespace shardkeep
