#include "ckpt/dist/world.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#ifdef SHARDKEEP_WITH_MPI
#include "ckpt/dist/mpi_communicator.h"
#else
#include "ckpt/base/fail.h"
#endif

namespace shardkeep {

std::unique_ptr<Communicator> JoinWorld() {
  constexpr std::array kSetByLaunchers = {"OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK"};
  if (std::ranges::none_of(kSetByLaunchers,
                           [](const char* name) { return std::getenv(name) != nullptr; })) {
    return nullptr;
  }
#ifdef SHARDKEEP_WITH_MPI
  return StartMpiWorld();
#else
  Fail(ErrorKind::kUnsupported,
       "an MPI launcher started this process, but Shardkeep was built without MPI. Run it alone, "
       "or rebuild it with MPI installed.");
#endif
}

}  // namespace shardkeep
