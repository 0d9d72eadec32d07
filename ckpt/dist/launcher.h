// Finds out which launcher started this process, and the process's place in the job.
// docs/launchers.md has the rules.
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
  kTorchrun,  // torchrun, or anything else that sets RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT.
  kSlurm,     // srun without PMIx.
  kMpi,       // mpirun, mpiexec, or srun with PMIx.
};

struct Launch {
  Launcher launcher = Launcher::kNone;
  int rank = 0;
  int world_size = 1;  // The number of ranks, or 0 if only MPI can tell.
  int local_rank = 0;  // The rank among those of this host, or -1 if the launcher does not say.
  bool offers_mpi = false;  // Whether the launcher can start MPI.

  // The address and port at which the ranks meet without MPI. They are empty and 0 for one rank,
  // and under mpirun.
  std::string address;
  int port = 0;
  // Whether the key-value store of torchrun's agent listens on `port`.
  bool port_is_agent_store = false;
  bool spans_hosts = false;       // Whether the job is known to run on several hosts.
  bool has_one_host = false;      // Whether the job is known to run on one host.
  bool is_on_later_host = false;  // Whether this rank is known to run on another host than rank 0.
  std::string job;                // A name that tells this job from others that use the same port.
  std::string interface;          // The network interface that the user chose for Gloo, if any.

  // A host that does not answer for this long is taken for lost.
  std::chrono::seconds host_timeout = std::chrono::minutes(2);
};

// Returns what `environment` says about the launch. It does no I/O. A variable that is empty counts
// as unset. Throws Error (kInvalidArgument), naming the variables, if those of a launcher are
// incomplete, malformed or contradict each other.
Launch DiscoverLaunch(const Environment& environment);

// Sets the `interface` and the `host_timeout` of `launch` as DiscoverLaunch does, for ranks that
// find each other in another way. Throws Error (kInvalidArgument) if a variable is malformed.
void ReadGlooVariables(const Environment& environment, Launch& launch);

// Returns a copy of this process's environment variables.
Environment ProcessEnvironment();

}  // namespace shardkeep
