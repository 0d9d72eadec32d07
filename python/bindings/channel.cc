#include "python/bindings/channel.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <tuple>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/dist/descriptors.h"
#include "ckpt/dist/gloo_communicator.h"
#include "ckpt/dist/interruption.h"
#include "ckpt/dist/launcher.h"
#include "ckpt/dist/peer_channel.h"
#include "python/bindings/calls.h"

namespace shardkeep::python {
namespace {

// The first failure of a channel and its duplicates. Any thread may use it.
class FirstFailure {
 public:
  std::optional<Error> error() const {
    const std::lock_guard lock(mutex_);
    return error_;
  }

  void Note(const Error& error) {
    const std::lock_guard lock(mutex_);
    if (!error_) error_ = error;
  }

 private:
  mutable std::mutex mutex_;
  std::optional<Error> error_;
};

// Lets Ctrl-C end the transfers of another channel, whose waits in Gloo cannot wake up to check.
class InterruptibleChannel final : public PeerChannel {
 public:
  // Only `inner` names ranks in messages, so the list here merely has the right size.
  InterruptibleChannel(std::shared_ptr<PeerChannel> inner, Channel ranks)
      : PeerChannel(inner->rank(), std::vector<int>(inner->size())),
        inner_(std::move(inner)),
        ranks_(std::move(ranks)) {}

  void Cancel() override { inner_->Cancel(); }

 private:
  void Transfer(std::span<const Outgoing> sends, std::span<const Incoming> receives,
                const Deadline& deadline) override {
    const auto stop = [&] {
      // This rank will skip the collective calls in which the others look for the cause.
      ranks_.Abandon(
          {ErrorKind::kTimeout,
           fmt::format("rank {} stopped waiting: it was interrupted by a signal.", rank())});
      Cancel();
    };
    RunInterruptibly([&] { inner_->Exchange(sends, receives, deadline.left()); }, stop);
  }

  // A transfer may have ended just before it was cancelled. The next one fails, and tells the
  // peers.
  void Abandon() override {
    Cancel();
    try {
      inner_->Exchange({}, {}, {});
    } catch (const Error&) {
      return;
    }
  }

  std::shared_ptr<PeerChannel> inner_;
  Channel ranks_;
};

Timeout FromSeconds(double seconds) {
  return std::chrono::ceil<Timeout>(std::chrono::duration<double>(seconds));
}

}  // namespace

struct Channel::Connection {
  Connection(std::unique_ptr<Communicator> own, Timeout first_timeout,
             std::shared_ptr<FirstFailure> shared_failure)
      : communicator(std::move(own)), timeout(first_timeout), failure(std::move(shared_failure)) {}
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  // A forked child has none of the communicator's threads, and shares its sockets with the parent.
  ~Connection() {
    if (process != getpid()) std::ignore = communicator.release();
  }

  std::unique_ptr<Communicator> communicator;
  GlooRanks* first = nullptr;  // This is `communicator`, or null in a duplicate.
  std::atomic<Timeout> timeout;
  std::shared_ptr<FirstFailure> failure;
  std::weak_ptr<Connection> new_duplicate;
  pid_t process = getpid();
};

template <typename Call>
auto Channel::Talk(Timeout given, Call call) {
  ShareFailure();
  const Timeout own = connection_->timeout;
  try {
    return call(*connection_->communicator, given < context_timeout_ ? std::min(given, own) : own);
  } catch (const Error& error) {
    connection_->failure->Note(error);
    throw;
  } catch (const std::exception& error) {
    connection_->failure->Note(Error(ErrorKind::kTimeout, error.what()));
    throw;
  }
}

int Channel::rank() const { return connection_->communicator->rank(); }

int Channel::size() const { return connection_->communicator->size(); }

std::vector<std::string> Channel::Gather(std::string message, Timeout given) {
  return Talk(given, [&](Communicator& ranks, Timeout timeout) {
    return ranks.Gather(std::move(message), timeout);
  });
}

std::string Channel::Broadcast(std::string message, int root, Timeout given) {
  return Talk(given, [&](Communicator& ranks, Timeout timeout) {
    return ranks.Broadcast(std::move(message), root, timeout);
  });
}

void Channel::AllReduce(std::span<uint64_t> values, Reduction reduction, Timeout given) {
  Talk(given,
       [&](Communicator& ranks, Timeout timeout) { ranks.AllReduce(values, reduction, timeout); });
}

std::unique_ptr<Communicator> Channel::Duplicate(Timeout given) {
  return Talk(given, [&](Communicator& ranks, Timeout timeout) {
    auto copy =
        std::make_shared<Connection>(ranks.Duplicate(timeout), timeout, connection_->failure);
    connection_->new_duplicate = copy;
    return std::make_unique<Channel>(std::move(copy), context_timeout_);
  });
}

std::unique_ptr<PeerChannel> Channel::OpenChannel(Timeout given) {
  return Talk(given, [&](Communicator& ranks, Timeout timeout) {
    return std::make_unique<InterruptibleChannel>(ranks.OpenChannel(timeout), *this);
  });
}

std::shared_ptr<PeerChannel> Channel::ConnectPeers(std::span<const int> peers, Timeout given) {
  return Talk(given, [&](Communicator& ranks, Timeout timeout) {
    return std::make_shared<InterruptibleChannel>(ranks.ConnectPeers(peers, timeout), *this);
  });
}

double Channel::timeout_seconds() const {
  return std::chrono::duration<double>(connection_->timeout.load()).count();
}

void Channel::set_timeout_seconds(double seconds) { connection_->timeout = FromSeconds(seconds); }

bool Channel::has_failed() const { return connection_->failure->error().has_value(); }

void Channel::ShareFailure() {
  if (connection_->first == nullptr) return;
  if (const std::optional<Error> error = connection_->failure->error())
    connection_->first->Abandon(*error);
}

void Channel::Abandon(const Error& reason) {
  connection_->failure->Note(reason);
  ShareFailure();
}

std::optional<Channel> Channel::TakeDuplicate() {
  std::shared_ptr<Connection> copy = std::exchange(connection_->new_duplicate, {}).lock();
  return copy ? std::optional(Channel(std::move(copy))) : std::nullopt;
}

namespace {

// `joiner` is a _Joiner of the package's _joining.py.
Channel Connect(int rank, int size, const std::string& host, double timeout_seconds,
                nb::handle joiner) {
  Launch launch{.rank = rank, .world_size = size};
  ReadGlooVariables(ProcessEnvironment(), launch);
  const Timeout timeout = FromSeconds(timeout_seconds);
  const auto exchange = [&](const RankMessages& messages) {
    RankMessages received;
    CallPython(ErrorKind::kTimeout, [&] {
      const nb::dict sent;
      for (const auto& [peer, text] : messages) sent[nb::int_(peer)] = ToBytes(text);
      const auto answers = nb::cast<nb::dict>(joiner.attr("exchange")(sent));
      for (const auto [peer, text] : answers)
        received[nb::cast<int>(peer)] = FromBytes(nb::bytes(text));
    });
    return received;
  };
  std::shared_ptr<Channel::Connection> connection;
  Released([&] {
    const InterruptCheck check([&] {
      CheckSignalsInWait();
      CallPython(ErrorKind::kCancelled, [&] { joiner.attr("look_for_failure")(); });
    });
    std::unique_ptr<GlooRanks> ranks = ConnectGlooRanks(launch, host, exchange, Deadline(timeout));
    GlooRanks* const first = ranks.get();
    connection = std::make_shared<Channel::Connection>(std::move(ranks), timeout,
                                                       std::make_shared<FirstFailure>());
    connection->first = first;
  });
  return Channel(std::move(connection));
}

}  // namespace

void BindChannel(nb::module_& module) {
  nb::class_<Channel>(module, "Channel")
      .def_prop_ro("rank", &Channel::rank)
      .def_prop_ro("size", &Channel::size)
      .def_prop_rw("timeout", &Channel::timeout_seconds, &Channel::set_timeout_seconds)
      .def_prop_ro("has_failed", &Channel::has_failed)
      .def("share_failure", [](Channel& self) { Released([&] { self.ShareFailure(); }); })
      .def("take_duplicate", &Channel::TakeDuplicate)
      .def("least",
           [](Channel& self, const nb::args& given) {
             auto values = nb::cast<std::vector<uint64_t>>(given);
             Released([&] { self.AllReduce(values, Reduction::kMin, {}); });
             return values;
           })
      .def("broadcast",
           [](Channel& self, const nb::bytes& given, int root) {
             std::string message = FromBytes(given);
             Released([&] { message = self.Broadcast(std::move(message), root, {}); });
             return ToBytes(message);
           })
      .def("gather", [](Channel& self, const nb::bytes& given) {
        std::vector<std::string> messages;
        Released([&, message = FromBytes(given)] { messages = self.Gather(message, {}); });
        nb::list all;
        for (const std::string& message : messages) all.append(ToBytes(message));
        return all;
      });
  module.def("connect", Connect);
  module.def("require_descriptors", [](int rank) {
    try {
      RequireDescriptors(kSpareDescriptors);
    } catch (const Error& error) {
      FailBecause(error, "rank {}: {}", rank, error.message());
    }
  });
}

}  // namespace shardkeep::python
