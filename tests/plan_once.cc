// Plans 1,024 tensors over RANKS simulated ranks, for a test that counts the instructions.
#include <cstdio>
#include <cstdlib>
#include <exception>

#include "bench/simulated_job.h"

int main(int argc, char** argv) try {
  namespace bench = shardkeep::bench;
  const int ranks = argc == 2 ? static_cast<int>(std::strtol(argv[1], nullptr, 10)) : 0;
  if (ranks < 1) {
    std::fputs("usage: plan_once RANKS\n", stderr);
    return 2;
  }
  const auto plan = shardkeep::PlanJob(bench::Gather(bench::RowShards(1024, ranks, 8)).Unpack());
  return plan.catalog.tensors.at(1023).cut->PieceCount() == ranks ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
