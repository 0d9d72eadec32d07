#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "ckpt/base/error.h"
#include "ckpt/dist/gloo_link.h"

namespace shardkeep {

struct Message {
  enum class Kind : uint8_t {
    kData,     // A step of a collective call; `tag` says of which.
    kWaiting,  // The sender is in the call, and is held up by the rank in `tag`.
    kAbort,    // The sender has given up, for the reason in `parts`.
  };

  Kind kind = Kind::kData;
  uint64_t tag = 0;
  std::vector<std::string> parts;
};

// What the neighbours of one rank share, so that it can wait for any of them.
struct PeerEvents {
  std::mutex mutex;
  std::condition_variable changed;
};

// The mail to and from one rank. Two threads carry it, because a wait in Gloo watches only one
// connection and destroys it on a time-out. Once started, use it only with the events's mutex
// held, and destroy it without; every change rings the bell.
class TreePeer {
 public:
  TreePeer(int world_rank, std::unique_ptr<GlooLink> link, PeerEvents& events);
  TreePeer(const TreePeer&) = delete;
  TreePeer& operator=(const TreePeer&) = delete;
  ~TreePeer();  // Drops what has not been sent.

  int world_rank() const { return world_rank_; }
  bool is_gone() const { return is_gone_; }
  const std::optional<Error>& abort_reason() const { return abort_reason_; }

  // Whom to blame if no data comes: the rank that this one says it waits for, or else this one.
  int suspect() const { return suspect_; }

  bool has_data() const { return !inbox_.empty(); }
  Message TakeData();

  void Send(std::shared_ptr<const Message> message);
  bool is_flushed() const { return outbox_.empty(); }

  // Sends kWaiting, unless the last message already said the same.
  void SayWaitingFor(int rank);

 private:
  void ReadAll();
  void WriteAll();
  void Stop();

  int world_rank_;
  std::unique_ptr<GlooLink> link_;
  PeerEvents& events_;
  std::condition_variable has_work_;
  std::deque<Message> inbox_;
  std::deque<std::shared_ptr<const Message>> outbox_;  // The first may be on its way.
  std::optional<Error> abort_reason_;
  int suspect_;
  std::optional<int> said_waiting_for_;
  bool is_gone_ = false;
  bool stopping_ = false;
  std::thread reader_;
  std::thread writer_;
};

}  // namespace shardkeep
