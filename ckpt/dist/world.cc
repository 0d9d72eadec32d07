#include "ckpt/dist/world.h"

#include "ckpt/base/fail.h"
#include "ckpt/dist/launcher.h"
#include "ckpt/dist/parent_rank.h"

#ifdef SHARDKEEP_WITH_GLOO
#include "ckpt/dist/gloo_communicator.h"
#endif
#ifdef SHARDKEEP_WITH_MPI
#include "ckpt/dist/mpi_communicator.h"
#endif

namespace shardkeep {
namespace {

// MPI starts only once for each rank, and a child that tries again can make the launcher end the
// job.
[[maybe_unused]] void RefuseChildOfMpiRank(const Launch& launch) {
  if (!ProcessEnvironment()["SHARDKEEP_LAUNCHER"].empty()) return;
  const std::optional<ParentRank> parent = FindParentRank(launch);
  if (!parent || !parent->has_mpi) return;
  Fail(ErrorKind::kInvalidArgument,
       "this process was started by {}, which is itself rank {} of an MPI job, so it cannot join "
       "the "
       "other ranks. Set SHARDKEEP_ALONE=1 to run it as one process. If that program starts it on "
       "every rank and never starts "
       "MPI, set SHARDKEEP_LAUNCHER=mpi.",
       parent->name, launch.rank);
}

// TryMpi and TryGloo return null if the launcher or this build does not allow that transport.

std::unique_ptr<Communicator> TryMpi([[maybe_unused]] const Launch& launch) {
#ifdef SHARDKEEP_WITH_MPI
  if (launch.offers_mpi) {
    RefuseChildOfMpiRank(launch);
    std::unique_ptr<Communicator> world = StartMpiWorld();
    // An MPI that does not understand the launcher starts each process as a job of its own.
    if (world->size() == 1 && launch.world_size > 1) {
      Fail(ErrorKind::kUnsupported,
           "the launcher started {} ranks, but MPI sees only one. Use the launcher of the MPI that "
           "Shardkeep was built with.",
           launch.world_size);
    }
    return world;
  }
#endif
  return nullptr;
}

std::unique_ptr<Communicator> TryGloo([[maybe_unused]] const Launch& launch,
                                      [[maybe_unused]] Timeout timeout) {
#ifdef SHARDKEEP_WITH_GLOO
  if (!launch.address.empty()) return StartGlooWorld(launch, timeout);
#endif
  return nullptr;
}

}  // namespace

Timeout DefaultJoinTimeout() {
  const Launch launch = DiscoverLaunch(ProcessEnvironment());
  return launch.world_size != 1 && FindParentRank(launch) ? kChildJoinTimeout : kDefaultJoinTimeout;
}

std::unique_ptr<Communicator> JoinWorld(Timeout timeout) {
  const Launch launch = DiscoverLaunch(ProcessEnvironment());
  if (launch.world_size == 1) return nullptr;
  // srun may allow both, and then either will do.
  const bool prefers_mpi = launch.launcher == Launcher::kMpi;
  std::unique_ptr<Communicator> world = prefers_mpi ? TryMpi(launch) : TryGloo(launch, timeout);
  if (!world) world = prefers_mpi ? TryGloo(launch, timeout) : TryMpi(launch);
  if (world) return world;
  Fail(ErrorKind::kUnsupported,
       "{0} started this process, but Shardkeep was built without {1}. Run it alone, or rebuild "
       "it with {1} installed.",
       prefers_mpi ? "an MPI launcher" : "torchrun or srun", prefers_mpi ? "MPI" : "Gloo");
}

std::unique_ptr<Communicator> JoinWorld() { return JoinWorld(DefaultJoinTimeout()); }

}  // namespace shardkeep
