#pragma once

#include <string>
#include <string_view>

#include "ckpt/dist/deadline.h"
#include "ckpt/dist/socket.h"

namespace shardkeep {

// A client of the key-value store (c10d's TCPStore) that torchrun's agent keeps on MASTER_PORT. The
// store outlives restarts of the workers, and so do its keys. Throws as Socket does.
class AgentStore {
 public:
  AgentStore(Socket socket, const Deadline& deadline);

  void Set(std::string_view key, std::string_view value) const;
  void Delete(std::string_view key) const;

  // Waits until the key is there. Empty if it is deleted just then.
  std::string Await(std::string_view key) const;

 private:
  Socket socket_;
  Deadline deadline_;
};

}  // namespace shardkeep
