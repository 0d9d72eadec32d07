#include "train/loop/open_device.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <limits>
#include <map>
#include <thread>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "train/cpu/cpu_device.h"

namespace shardkeep::train {
namespace {

// A container may see all of a host's cores, and have time for only a few.
int64_t CoresOfQuota() {
  int64_t quota = 0;
  int64_t period = 0;
  std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period;
  return quota > 0 && period > 0 ? CeilDiv(quota, period) : std::numeric_limits<int>::max();
}

// Collective. Ranks share cores if they are on one host and have the same affinity.
int ShareOfCores(const Group& group) {
  cpu_set_t allowed = {};
  const int64_t cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                            ? CPU_COUNT(&allowed)
                            : static_cast<int>(std::thread::hardware_concurrency());
  const std::vector<std::string> places = group.Collect([&] {
    std::array<char, 256> host = {};
    gethostname(host.data(), host.size() - 1);
    std::string place = host.data();
    AppendScalar(place, allowed);
    return place;
  });
  const std::string counts = group.OnRoot([&] {
    std::map<std::string, int> ranks_at;
    for (const std::string& place : places) ++ranks_at[place];
    std::string by_rank;
    for (const std::string& place : places) AppendScalar(by_rank, ranks_at[place]);
    return by_rank;
  });
  const int sharers = LoadScalar<int>(&counts[group.rank() * sizeof(int)]);
  return static_cast<int>(std::max<int64_t>(1, std::min(cores, CoresOfQuota()) / sharers));
}

}  // namespace

std::unique_ptr<Device> OpenDevice(const std::string& kind, const Context& context) {
  if (kind != "auto" && kind != "cpu") {
    Fail(ErrorKind::kUnsupported,
         "the device is {}, but Shardkeep trains on the CPU only. Use 'cpu'.", Quoted(kind));
  }
  const int share = ShareOfCores(context.group());
  std::unique_ptr<Device> device;
  context.group().OnAll(
      [&] { device = OpenCpuDevice(context.threads > 0 ? context.threads : share); });
  return device;
}

}  // namespace shardkeep::train
