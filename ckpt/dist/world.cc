#include "ckpt/dist/world.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string_view>

#ifdef SHARDKEEP_WITH_MPI
#include "ckpt/dist/mpi_communicator.h"
#else
#include "ckpt/base/fail.h"
#endif

namespace shardkeep {

std::unique_ptr<Communicator> JoinWorld() {
  const auto is_one = [](const char* name) {
    const char* value = std::getenv(name);
    return value != nullptr && std::string_view(value) == "1";
  };
  if (is_one("SHARDKEEP_ALONE") || is_one("OMPI_COMM_WORLD_SIZE") || is_one("PMI_SIZE"))
    return nullptr;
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
