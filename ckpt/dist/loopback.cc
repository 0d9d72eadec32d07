#include "ckpt/dist/loopback.h"

#include <algorithm>
#include <vector>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/dist/socket.h"

namespace shardkeep {

std::optional<std::string> LoopbackAdvice(const Launch& launch) {
  if (launch.address.empty() || launch.has_one_host) return std::nullopt;
  std::vector<Endpoint> endpoints;
  try {
    endpoints = Resolve(launch.address, launch.port);
  } catch (const Error&) {
    return std::nullopt;  // The rendezvous will report that the name is unknown.
  }
  if (!std::ranges::all_of(endpoints, &Endpoint::is_loopback)) return std::nullopt;
  const std::string numeric = endpoints[0].host();
  return fmt::format(
      "On host {}, rank 0's address {} {} a loopback address, which leads to no other host. For a "
      "job on several hosts, give an address that all of them reach: in MASTER_ADDR, or in "
      "torchrun's --master-addr or --local-addr.",
      Quoted(Hostname()), Quoted(launch.address),
      numeric == launch.address ? "is" : fmt::format("resolves to {},", numeric));
}

}  // namespace shardkeep
