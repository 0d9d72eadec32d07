#include "ckpt/dist/rendezvous.h"

#include <algorithm>
#include <array>
#include <climits>
#include <list>
#include <optional>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/random_id.h"
#include "ckpt/base/text.h"
#include "ckpt/dist/agent_store.h"
#include "ckpt/dist/deadline.h"
#include "ckpt/dist/descriptors.h"
#include "ckpt/dist/error_codec.h"
#include "ckpt/dist/master_address.h"

namespace shardkeep {
namespace {

using std::chrono::seconds;

constexpr uint64_t kMagic = 0x33'5a'56'44'52'4b'48'53;  // These bytes spell "SHKRDVZ3".
// The extra time that a rank waits, so that rank 0's explanation of a time-out can arrive.
constexpr Timeout kGrace(500);
constexpr uint8_t kApproved = 0xff;
constexpr uint8_t kRefused = 0;  // An encoded Error follows this byte.

// A hostname travels padded with zeros.
using PackedName = std::array<char, HOST_NAME_MAX>;

PackedName PackedHostname() {
  PackedName packed = {};
  Hostname().copy(packed.data(), packed.size());
  return packed;
}

std::string Unpack(const PackedName& name) { return {name.begin(), std::ranges::find(name, '\0')}; }

// Rank 0 speaks first, so that a rank sends nothing to another program that has the port. Its
// hostname follows.
struct Greeting {
  uint64_t magic = kMagic;
  uint64_t token = 0;  // A number that identifies the job.
  friend bool operator==(const Greeting&, const Greeting&) = default;
};

struct Hello {
  Greeting greeting;
  int32_t rank = 0;
  int32_t world_size = 0;
  int64_t patience_ms = 0;
  PackedName hostname = {};
};

// What rank 0 posts in the agent's store. The token is random, so that what a killed rank 0 left
// there matches no listener.
struct Notice {
  uint64_t token = 0;
  int64_t port = 0;
};

template <typename T>
std::string BytesOf(const T& value) {
  std::string bytes;
  AppendScalar(bytes, value);
  return bytes;
}

// A process that has connected to rank 0, and has yet to say which rank it is.
struct Caller {
  Socket socket;
  bool greeted = false;
  std::string hello;

  // Greets the caller and reads its hello, as far as that needs no waiting. Returns false if the
  // caller has gone, as a rank of another job does.
  bool Converse(const Greeting& greeting, const Deadline& deadline) {
    try {
      if (!std::exchange(greeted, true)) {
        socket.Write(BytesOf(greeting) + BytesOf(PackedHostname()), deadline);
      }
      socket.ReadAvailable(hello, sizeof(Hello));
      return true;
    } catch (const Error&) {
      return false;
    }
  }
};

// Returns the FNV-1a hash of the job's name.
uint64_t TokenOf(const Launch& launch) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const unsigned char byte : launch.job) hash = (hash ^ byte) * 0x100000001b3;
  return hash;
}

std::string StoreKey(const Launch& launch) { return "/shardkeep/" + launch.job; }

std::string Refusal(const Error& error) {
  std::string verdict = BytesOf(kRefused);
  AppendString(verdict, EncodeError(error));
  return verdict;
}

std::string MissingRanks(const std::vector<RankConnection>& peers) {
  constexpr int kMostNamed = 8;
  std::string names;
  int count = 0;
  for (size_t rank = 1; rank < peers.size(); ++rank) {
    if (peers[rank].socket.is_open() || ++count > kMostNamed) continue;
    names += fmt::format("{}{}", count == 1 ? "" : ", ", rank);
  }
  if (count > kMostNamed) names += fmt::format(" and {} more", count - kMostNamed);
  return (count == 1 ? "rank " : "ranks ") + names;
}

std::string EncodeRankMessages(const RankMessages& messages) {
  std::string bytes = BytesOf<uint32_t>(messages.size());
  for (const auto& [rank, text] : messages) {
    AppendScalar<int32_t>(bytes, rank);
    AppendString(bytes, text);
  }
  return bytes;
}

RankMessages ReadRankMessages(const Socket& socket, int world_size, const Deadline& deadline) {
  RankMessages messages;
  for (auto count = socket.ReadScalar<uint32_t>(deadline); count > 0; --count) {
    const auto rank = socket.ReadScalar<int32_t>(deadline);
    if (rank < 0 || rank >= world_size) Fail(ErrorKind::kIo, "the answer makes no sense");
    messages[rank] = socket.ReadString(deadline);
  }
  return messages;
}

}  // namespace

template <typename Talk>
auto Rendezvous::With(int rank, Talk talk) const {
  const RankConnection& peer = peers_[rank];
  try {
    return talk(peer.socket);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kNotFound) {
      throw Error(ErrorKind::kTimeout, DescribeSilentHost(peer, launch_.host_timeout));
    }
    Fail(ErrorKind::kTimeout,
         "lost rank {} while the ranks were joining: {}. Look at its output on host {}.", rank,
         error.what(), Quoted(peer.hostname));
  }
}

Rendezvous::Rendezvous(Launch launch, const Deadline& deadline)
    : launch_(std::move(launch)), deadline_(deadline) {
  if (launch_.rank != 0) {
    Visit();
    return;
  }
  try {
    Host();
  } catch (const Error& error) {
    Dismiss(error);
    throw;
  }
}

void Rendezvous::Host() {
  Socket listener = Listen(launch_, deadline_);
  std::optional<AgentStore> store;
  const auto with_store = [&](const auto& use) {
    try {
      use();
    } catch (const Error& error) {
      Fail(ErrorKind::kTimeout,
           "rank 0 cannot use torchrun's store at {}: {}. Set SHARDKEEP_PORT to a free port, to "
           "do without it.",
           Where(launch_), error.what());
    }
  };
  const uint64_t token = launch_.port_is_agent_store ? RandomId() : TokenOf(launch_);
  if (launch_.port_is_agent_store) {
    with_store([&] {
      const std::vector<Endpoint> master = Resolve(launch_.address, launch_.port);
      const Deadline soon = deadline_.Within(launch_.host_timeout);
      store.emplace(RetryUntil(soon, [&] { return Socket::Connect(master, soon); }), deadline_);
      store->Set(StoreKey(launch_), BytesOf(Notice{token, listener.local().port()}));
    });
  }
  try {
    RequireDescriptors(launch_.world_size + kSpareDescriptors);
  } catch (const Error& cause) {
    const Error error(cause.kind(), fmt::format("rank 0 needs a socket for each of the {} ranks "
                                                "while they join, but {}",
                                                launch_.world_size, cause.message()));
    RefuseAll(listener, token, error);
    throw Error(error);
  }
  Admit(listener, token);
  // The listener closes before any rank continues, or the job's next rendezvous could find this
  // one.
  listener = {};
  if (store) with_store([&] { store->Delete(StoreKey(launch_)); });

  // If any rank came from outside, the address that it used serves all ranks of this host.
  const auto outside =
      std::find_if(peers_.begin() + 1, peers_.end(),
                   [](const RankConnection& peer) { return !peer.socket.local().is_loopback(); });
  host_ = (outside == peers_.end() ? peers_[1] : *outside).socket.local().host();
  std::string approval = BytesOf(kApproved);
  AppendString(approval, host_);
  for (int rank = 1; rank < launch_.world_size; ++rank) {
    With(rank, [&](const Socket& socket) { socket.Write(approval, deadline_); });
  }
}

// Tells the ranks that come soon of `error`, one at a time, so that they do not wait in vain.
void Rendezvous::RefuseAll(const Socket& listener, uint64_t token, const Error& error) const {
  const Deadline deadline = deadline_.Within(kMaxRetryTime);
  for (int told = 1; told < launch_.world_size && !deadline.passed();) {
    Socket::AwaitAny(std::array{&listener}, deadline);
    try {
      const std::optional<Socket> caller = listener.Accept();
      if (!caller) continue;
      caller->Write(BytesOf(Greeting{.token = token}) + BytesOf(PackedHostname()), deadline);
      caller->ReadScalar<Hello>(deadline.Within(seconds(5)));
      caller->WriteIfPossible(Refusal(error));
      ++told;
    } catch (const Error&) {
      continue;  // The caller has gone, as a rank of another job does.
    }
  }
}

void Rendezvous::Admit(const Socket& listener, uint64_t token) {
  const Greeting greeting{.token = token};
  std::list<Caller> callers;
  int missing = launch_.world_size - 1;
  peers_.resize(launch_.world_size);
  // The deadline shrinks to that of the rank that gives up first, which must still be told which
  // ranks are missing.
  Deadline deadline = deadline_;

  const auto admit = [&](Socket socket, const Hello& hello) {
    if (hello.greeting != greeting) return;
    const bool fits =
        hello.world_size == launch_.world_size && hello.rank > 0 && hello.rank < launch_.world_size;
    socket.KeepAlive(launch_.host_timeout);
    RankConnection connection{std::move(socket), hello.rank, Unpack(hello.hostname)};
    if (fits &&
        (!peers_[hello.rank].socket.is_open() || peers_[hello.rank].socket.PeerHasClosed())) {
      missing -= peers_[hello.rank].socket.is_open() ? 0 : 1;
      peers_[hello.rank] = std::move(connection);
      deadline = deadline.Within(Timeout(hello.patience_ms));
      return;
    }
    peers_.push_back(std::move(connection));  // Dismiss can then tell this rank why it is refused.
    Fail(ErrorKind::kInvalidArgument,
         "{} came to {}, where rank 0 of {} is waiting. Check the launcher's variables, and give "
         "each job a port of its own.",
         fits ? fmt::format("a second rank {}", hello.rank)
              : fmt::format("rank {} of {}", hello.rank, hello.world_size),
         Where(launch_), launch_.world_size);
  };
  const auto accept = [&] {
    try {
      return listener.Accept();
    } catch (const Error& error) {
      Fail(ErrorKind::kIo, "rank 0 cannot accept {} ranks: {}. Raise 'ulimit -n' above that.",
           launch_.world_size, error.what());
    }
  };

  // Checking all ranks that have joined, each time that one more joins, would take quadratic time.
  constexpr seconds kCheckPeriod(1);
  for (Deadline check(kCheckPeriod); missing > 0;) {
    if (check.passed()) {
      CheckHosts();
      check = Deadline(kCheckPeriod);
    }
    if (deadline.passed()) {
      Fail(ErrorKind::kTimeout, WaitLonger(),
           "{} of {} did not join at {} within {:g} s, and may just be late. Start the same "
           "command on every rank, or set SHARDKEEP_ALONE=1 to run it as one process.{}",
           MissingRanks(peers_), launch_.world_size, Where(launch_), deadline_.seconds(),
           LoopbackSuffix(launch_));
    }
    std::vector<const Socket*> sockets = {&listener};
    for (const Caller& caller : callers) sockets.push_back(&caller.socket);
    Socket::AwaitAny(sockets, deadline.Within(check.left()));

    while (std::optional<Socket> socket = accept()) callers.push_back({std::move(*socket)});
    for (auto caller = callers.begin(); caller != callers.end();) {
      const bool is_there = caller->Converse(greeting, deadline);
      const bool is_known = caller->hello.size() == sizeof(Hello);
      if (is_known) admit(std::move(caller->socket), LoadScalar<Hello>(caller->hello.data()));
      caller = is_there && !is_known ? std::next(caller) : callers.erase(caller);
    }
  }
}

// A rank that has merely left may come again, as after a restart by torchrun.
void Rendezvous::CheckHosts() const {
  for (const RankConnection& peer : peers_) {
    if (peer.socket.is_open() && peer.socket.TakeState() == Socket::State::kSilent) {
      throw Error(ErrorKind::kTimeout, DescribeSilentHost(peer, launch_.host_timeout));
    }
  }
}

RankConnection Rendezvous::FindHost() const {
  const std::vector<Endpoint> master = ResolveMaster(launch_, deadline_);
  Dialer dialer(launch_, deadline_);
  // Another program on the port may never speak, while rank 0 may only be busy.
  Timeout patience = seconds(1);
  const auto attempt = [&] {
    Greeting expected{.token = TokenOf(launch_)};
    Socket socket = dialer.DialMaster(master);
    if (launch_.port_is_agent_store) {
      const std::string posted =
          AgentStore(std::exchange(socket, {}), deadline_).Await(StoreKey(launch_));
      if (posted.size() != sizeof(Notice)) Fail(ErrorKind::kIo, "it has posted no port");
      const auto notice = LoadScalar<Notice>(posted.data());
      expected.token = notice.token;
      socket = dialer.DialPosted(Resolve(launch_.address, static_cast<int>(notice.port)));
    }
    const Deadline soon = deadline_.Within(patience);
    patience = std::min(2 * patience, kMaxRetryTime);
    if (socket.ReadScalar<Greeting>(soon) != expected) {
      Fail(ErrorKind::kIo, "another job has the port");
    }
    std::string hostname = Unpack(socket.ReadScalar<PackedName>(deadline_));
    socket.Write(BytesOf(Hello{expected, launch_.rank, launch_.world_size, deadline_.left().count(),
                               PackedHostname()}),
                 deadline_);
    return RankConnection{std::move(socket), 0, std::move(hostname)};
  };
  try {
    return RetryUntil(dialer.give_up(), attempt);
  } catch (const Error& error) {
    dialer.FailAfter(error);
  }
}

void Rendezvous::Visit() {
  peers_.push_back(FindHost());
  deadline_ = Deadline(deadline_.left() + kGrace);
  AwaitApproval(0);
  const std::string master =
      With(0, [&](const Socket& socket) { return socket.ReadString(deadline_); });
  const Endpoint local = peers_[0].socket.local();
  host_ = local.is_loopback() ? master : local.host();
}

RankMessages Rendezvous::Exchange(const RankMessages& messages) {
  has_exchanged_ = true;
  if (launch_.rank != 0) {
    try {
      With(0, [&](const Socket& socket) {
        socket.Write(BytesOf(kApproved) + EncodeRankMessages(messages), deadline_);
      });
    } catch (const Error&) {
      AwaitApproval(0);  // Rank 0 may have said why it left.
      throw;
    }
    AwaitApproval(0);
    return With(0, [&](const Socket& socket) {
      return ReadRankMessages(socket, launch_.world_size, deadline_);
    });
  }
  try {
    const std::vector<RankMessages> inboxes = Route(messages);
    for (int rank = 1; rank < launch_.world_size; ++rank) {
      With(rank, [&](const Socket& socket) {
        socket.Write(BytesOf(kApproved) + EncodeRankMessages(inboxes[rank]), deadline_);
      });
      peers_[rank].socket = {};
    }
    return inboxes[0];
  } catch (const Error& error) {
    Dismiss(error);
    throw;
  }
}

void Rendezvous::Withdraw(const Error& error) const {
  if (!has_exchanged_) Dismiss(error);
}

std::vector<RankMessages> Rendezvous::Route(const RankMessages& messages) const {
  const int size = launch_.world_size;
  std::vector<RankMessages> inboxes(size);
  for (int sender = 0; sender < size; ++sender) {
    const auto read = [&](const Socket& socket) {
      return ReadRankMessages(socket, size, deadline_);
    };
    if (sender != 0) AwaitApproval(sender);
    for (const auto& [receiver, text] : sender == 0 ? messages : With(sender, read)) {
      inboxes[receiver][sender] = text;
    }
  }
  return inboxes;
}

// Reads whether `rank` goes on, and throws its error if it does not.
void Rendezvous::AwaitApproval(int rank) const {
  const auto verdict =
      With(rank, [&](const Socket& socket) { return socket.ReadScalar<uint8_t>(deadline_); });
  if (verdict == kApproved) return;
  throw DecodeError(With(rank, [&](const Socket& socket) { return socket.ReadString(deadline_); }));
}

void Rendezvous::Dismiss(const Error& error) const {
  const std::string verdict = Refusal(error);
  for (const RankConnection& peer : peers_) {
    if (peer.socket.is_open()) peer.socket.WriteIfPossible(verdict);
  }
}

}  // namespace shardkeep
