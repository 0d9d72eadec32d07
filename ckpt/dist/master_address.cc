#include "ckpt/dist/master_address.h"

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/dist/deadline.h"
#include "ckpt/dist/loopback.h"

namespace shardkeep {
namespace {

// Where rank 0 may listen, best first.
std::vector<Endpoint> ListeningEndpoints(const Launch& launch, const Deadline& deadline) {
  const int port = launch.port_is_agent_store ? 0 : launch.port;
  const std::vector<Endpoint> master = ResolveMaster(launch, deadline);
  // Many hosts resolve their own name to loopback, while the others resolve it properly.
  const std::string_view address = launch.address;
  const bool is_numeric =
      address.find(':') != address.npos || address.find_first_not_of("0123456789.") == address.npos;
  const bool may_differ_elsewhere = !launch.has_one_host && !is_numeric && address != "localhost";
  if (may_differ_elsewhere || !std::ranges::all_of(master, &Endpoint::is_loopback)) {
    return {Resolve("::", port).front(), Resolve("0.0.0.0", port).front()};
  }
  std::vector<Endpoint> endpoints;
  endpoints.reserve(master.size());
  for (const Endpoint& each : master) endpoints.push_back(Resolve(each.host(), port).front());
  return endpoints;
}

}  // namespace

std::string Where(const Launch& launch) {
  return fmt::format("{} port {}", Printable(launch.address), launch.port);
}

std::string LoopbackSuffix(const Launch& launch) {
  const std::optional<std::string> advice = LoopbackAdvice(launch);
  return advice ? " " + *advice : "";
}

std::vector<Endpoint> ResolveMaster(const Launch& launch, const Deadline& deadline) {
  try {
    return RetryUntil(deadline.Within(kMaxRetryTime),
                      [&] { return Resolve(launch.address, launch.port); });
  } catch (const Error& error) {
    Fail(ErrorKind::kIo, "cannot look up {}: {}. Set MASTER_ADDR to the host of rank 0.",
         Quoted(launch.address), error.what());
  }
}

Socket Listen(const Launch& launch, const Deadline& deadline) {
  const std::vector<Endpoint> endpoints = ListeningEndpoints(launch, deadline);
  try {
    return RetryUntil(deadline.Within(kMaxRetryTime), [&] {
      for (size_t i = 0;; ++i) {
        try {
          return Socket::Listen(endpoints[i]);
        } catch (const Error& error) {
          // The next address helps where IPv6 is off, but ranks would not find it behind a rival.
          if (error.kind() == ErrorKind::kAlreadyExists || i + 1 == endpoints.size()) throw;
        }
      }
    });
  } catch (const Error& error) {
    Fail(ErrorKind::kIo, "rank 0 cannot listen on {}: {}. Set SHARDKEEP_PORT to a free port.",
         Where(launch), error.what());
  }
}

Dialer::Dialer(const Launch& launch, const Deadline& deadline)
    : launch_(launch),
      deadline_(deadline),
      give_up_(deadline),
      has_false_loopback_(launch.is_on_later_host && LoopbackAdvice(launch).has_value()) {
  // The hosts of a job that is started by hand may still be booting.
  if (has_false_loopback_ || launch.port_is_agent_store || launch.launcher == Launcher::kSlurm) {
    NoteAnswer();
  }
}

Socket Dialer::DialMaster(std::span<const Endpoint> endpoints) {
  return Dial(endpoints, !launch_.port_is_agent_store && !has_false_loopback_);
}

Socket Dialer::DialPosted(std::span<const Endpoint> endpoints) {
  NoteAnswer();
  return Dial(endpoints, true);
}

void Dialer::FailAfter(const Error& error) const {
  const std::string start =
      fmt::format("rank {} did not reach rank 0 at {}", launch_.rank, Where(launch_));
  if (has_false_loopback_) {
    Fail(ErrorKind::kTimeout, "{}: {}. The launcher has put the two on different hosts.{}", start,
         error.what(), LoopbackSuffix(launch_));
  }
  if (!deadline_.passed()) {
    Fail(ErrorKind::kTimeout,
         "{}, where nothing has answered for {} s: {}. Check that host, its firewall and the "
         "launcher on it, and restart the job.",
         start, launch_.host_timeout.count(), error.what());
  }
  Fail(ErrorKind::kTimeout, WaitLonger(),
       "{} within {:g} s: {}. Rank 0 may just be late. Check that the same command runs as rank 0 "
       "on that host, or set SHARDKEEP_ALONE=1 to run it as one process.{}",
       start, deadline_.seconds(), error.what(), LoopbackSuffix(launch_));
}

Socket Dialer::Dial(std::span<const Endpoint> endpoints, bool may_be_refused) {
  const Timeout limit = std::min<Timeout>(kMaxRetryTime, launch_.host_timeout);
  try {
    Socket socket = Socket::Connect(endpoints, deadline_.Within(limit));
    socket.KeepAlive(launch_.host_timeout);
    NoteAnswer();
    return socket;
  } catch (const Error& error) {
    if (may_be_refused && error.kind() == ErrorKind::kIo) NoteAnswer();
    if (silence_.passed()) give_up_ = silence_;
    throw;
  }
}

void Dialer::NoteAnswer() {
  Timeout patience = launch_.host_timeout;
  // One machine may play several hosts, and then loopback does lead to rank 0. torchrun's store
  // is there before any rank, but rank 0 itself needs time to start.
  if (has_false_loopback_) {
    patience = std::min<Timeout>(
        patience, launch_.port_is_agent_store ? std::chrono::seconds(2) : kMaxRetryTime);
  }
  silence_ = Deadline(patience);
}

}  // namespace shardkeep
