// The connection between the ranks of a process group, as the package and the engine share it.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ckpt/base/error.h"
#include "ckpt/dist/communicator.h"
#include "python/bindings/casters.h"

namespace shardkeep::python {

// The engine's Gloo communicator, with a time-out that Python may change between two calls. That
// takes the place of the Context's, because a Saver outlives the call that made it. Copies share
// the connection, and no method needs the GIL. A forked child may destroy a Channel, which leaves
// the parent's connection alone.
//
// Ctrl-C ends its waits, and those of the PeerChannels that it returns.
//
// A failure of a duplicate makes the first channel fail too, so that the ranks connect anew. A
// duplicate outlives a failure of the first, and so does the save that it serves.
class Channel final : public Communicator {
 public:
  struct Connection;

  // A call that gives less than `context_timeout` means a short wait, and gets no more than that.
  explicit Channel(std::shared_ptr<Connection> connection, Timeout context_timeout = {})
      : connection_(std::move(connection)), context_timeout_(context_timeout) {}

  // Returns a copy for a Context that has this time-out.
  Channel ForContext(Timeout timeout) const { return Channel(connection_, timeout); }

  int rank() const override;
  int size() const override;
  std::vector<std::string> Gather(std::string message, Timeout given) override;
  std::string Broadcast(std::string message, int root, Timeout given) override;
  void AllReduce(std::span<uint64_t> values, Reduction reduction, Timeout given) override;
  std::unique_ptr<Communicator> Duplicate(Timeout given) override;
  std::unique_ptr<PeerChannel> OpenChannel(Timeout given) override;
  std::shared_ptr<PeerChannel> ConnectPeers(std::span<const int> peers, Timeout given) override;

  double timeout_seconds() const;
  void set_timeout_seconds(double seconds);

  // Returns whether this channel or one of its duplicates has failed.
  bool has_failed() const;

  // If `has_failed()`, makes the other ranks' calls on the first channel fail for the same reason.
  void ShareFailure();

  // Makes this channel fail for `reason`, and shares that.
  void Abandon(const Error& reason);

  // Returns the duplicate that the engine has asked for since the last call, if it has.
  std::optional<Channel> TakeDuplicate();

 private:
  // Returns `call(communicator, timeout)`, and notes its failure.
  template <typename Call>
  auto Talk(Timeout given, Call call);

  std::shared_ptr<Connection> connection_;
  Timeout context_timeout_;
};

void BindChannel(nb::module_& module);

}  // namespace shardkeep::python
