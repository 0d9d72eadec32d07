#include "ckpt/dist/parent_rank.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <initializer_list>
#include <string_view>
#include <tuple>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"

namespace shardkeep {
namespace {

std::ifstream OpenProcFile(int64_t pid, std::string_view name) {
  return std::ifstream(fmt::format("/proc/{}/{}", pid, name));
}

// Returns the process id of the parent of `pid`, or 0 if it is not known.
int64_t ParentOf(int64_t pid) {
  constexpr std::string_view kField = "PPid:";
  std::ifstream status = OpenProcFile(pid, "status");
  for (std::string line; std::getline(status, line);) {
    if (!line.starts_with(kField)) continue;
    return ParseDecimal(Trimmed(std::string_view(line).substr(kField.size()))).value_or(0);
  }
  return 0;
}

bool WasStartedAs(int64_t pid, const Launch& launch) {
  Environment environment;
  std::ifstream entries = OpenProcFile(pid, "environ");
  for (std::string entry; std::getline(entries, entry, '\0');) {
    if (const size_t equals = entry.find('='); equals != std::string::npos) {
      environment.emplace(entry.substr(0, equals), entry.substr(equals + 1));
    }
  }
  const auto place = [](const Launch& each) {
    return std::tie(each.launcher, each.rank, each.world_size, each.job);
  };
  try {
    const Launch theirs = DiscoverLaunch(environment);
    return place(theirs) == place(launch);
  } catch (const Error&) {
    return false;  // A launcher may have been given only some of the variables.
  }
}

// Returns whether the process has mapped a file whose name starts with one of `prefixes`.
bool HasLoaded(int64_t pid, std::initializer_list<std::string_view> prefixes) {
  std::ifstream maps = OpenProcFile(pid, "maps");
  for (std::string line; std::getline(maps, line);) {
    const std::string_view file = std::string_view(line).substr(line.rfind('/') + 1);
    const auto matches = [&](std::string_view prefix) { return file.starts_with(prefix); };
    if (std::ranges::any_of(prefixes, matches)) return true;
  }
  return false;
}

std::string NameOf(int64_t pid) {
  std::string name;
  std::ifstream file = OpenProcFile(pid, "comm");
  std::getline(file, name);
  return fmt::format("{} (process {})", Quoted(name), pid);
}

}  // namespace

std::optional<ParentRank> FindParentRank(const Launch& launch) {
  std::optional<ParentRank> nearest;
  for (int64_t pid = getppid(); pid > 0 && WasStartedAs(pid, launch); pid = ParentOf(pid)) {
    if (HasLoaded(pid, {"libmpi.", "libmpich."})) {
      return ParentRank{.name = NameOf(pid), .has_mpi = true};
    }
    if (!nearest && HasLoaded(pid, {"python3", "libpython3", "libtorch_cpu.", "libgloo."})) {
      nearest = ParentRank{.name = NameOf(pid)};
    }
  }
  return nearest;
}

}  // namespace shardkeep
