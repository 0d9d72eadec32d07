// Which launcher started this process, and its place in the job. docs/launchers.md has the rules.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <string>

namespace shardkeep {

using Environment = std::map<std::string, std::string, std::less<>>;

enum class Launcher : uint8_t {
  kNone,
  kTorchrun,  // Or anything else that sets RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT.
  kSlurm,     // srun without PMIx.
  kMpi,       // mpirun, mpiexec, or srun with PMIx.
};

struct Launch {
  Launcher launcher = Launcher::kNone;
  int rank = 0;
  int world_size = 1;       // 0 if only MPI can tell.
  int local_rank = 0;       // Among the ranks of this host; -1 if the launcher does not say.
  bool offers_mpi = false;  // The launcher can start MPI.

  // Where ranks meet without MPI. Empty and 0 for one rank, and under mpirun.
  std::string address;
  int port = 0;
  bool port_is_agent_store = false;  // The key-value store of torchrun's agent listens there.
  bool spans_hosts = false;          // Known to run on several hosts.
  bool has_one_host = false;         // Known to run on one host.
  bool is_on_later_host = false;     // Known to run on another host than rank 0.
  std::string job;                   // Tells this job from others that use the same port.
  std::string interface;             // The network interface that the user chose for Gloo, if any.

  // A host that does not answer for this long is taken for lost.
  std::chrono::seconds host_timeout = std::chrono::minutes(2);
};

// Does no I/O. A variable that is empty counts as unset. Throws Error (kInvalidArgument), naming
// the variables, if those of a launcher are incomplete, malformed or contradict each other.
Launch DiscoverLaunch(const Environment& environment);

// A copy of this process's variables.
Environment ProcessEnvironment();

}  // namespace shardkeep
