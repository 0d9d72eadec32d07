// Talks to torchrun's agent, so that rank 0 can tell the others on which port it listens.
#pragma once

#include <string>
#include <string_view>

#include "ckpt/dist/deadline.h"
#include "ckpt/dist/socket.h"

namespace shardkeep {

// A client of the key-value store (c10d's TCPStore) that torchrun's agent keeps on MASTER_PORT. The
// store outlives restarts of the workers, and so do its keys. Methods throw as those of Socket do.
class AgentStore {
 public:
  AgentStore(Socket socket, const Deadline& deadline);

  void Set(std::string_view key, std::string_view value) const;
  void Delete(std::string_view key) const;

  // Waits until `key` exists, and returns its value. Returns an empty string if the key is deleted
  // just then.
  std::string Await(std::string_view key) const;

 private:
  Socket socket_;
  Deadline deadline_;
};

}  // namespace shardkeep
