#include "ckpt/dist/launcher.h"

#include <set>
#include <sstream>
#include <tuple>

#include "tests/support/matchers.h"
#include "tests/support/thread_ranks.h"

namespace shardkeep::testing {
namespace {

const std::string torchrun =
    " RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 MASTER_ADDR=head MASTER_PORT=29500"
    " TORCHELASTIC_RUN_ID=run TORCHELASTIC_RESTART_COUNT=0 TORCHELASTIC_USE_AGENT_STORE=True ";
const std::string mpirun =
    " OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=6 OMPI_COMM_WORLD_LOCAL_RANK=0 PMIX_RANK=3 ";
const std::string sbatch = " SLURM_JOB_ID=77 SLURM_NTASKS=16 SLURM_PROCID=0 SLURM_LOCALID=0 ";
const std::string srun = sbatch +
                         " SLURM_STEP_ID=2 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 SLURM_LOCALID=1"
                         " SLURM_STEP_NODELIST=gpu[07-08] SLURM_STEP_NUM_NODES=2"
                         " SLURM_LAUNCH_NODE_IPADDR=login ";
const std::string srun_of_one = sbatch + " SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1 ";
const std::string all = torchrun + mpirun + srun;

// Returns the launch that is discovered from `assignments`, which are words such as NAME=value.
// Later words win.
Launch Discover(const std::string& assignments) {
  Environment environment;
  std::istringstream words(assignments);
  for (std::string word; words >> word;) {
    environment[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
  }
  return DiscoverLaunch(environment);
}

using Place = std::tuple<Launcher, int, int, int>;

Place PlaceIn(const std::string& assignments) {
  const Launch launch = Discover(assignments);
  return {launch.launcher, launch.rank, launch.world_size, launch.local_rank};
}

::testing::AssertionResult IsRefused(const std::string& assignments,
                                     std::initializer_list<std::string_view> parts) {
  return Says(ErrorOf([&] { Discover(assignments); }), ErrorKind::kInvalidArgument, parts);
}

TEST(LauncherTest, ProcessWithoutPeersIsAlone) {
  for (const std::string& assignments : {
           std::string(),
           std::string("MASTER_ADDR=head MASTER_PORT=29500 LOCAL_RANK=0"),
           std::string("RANK= WORLD_SIZE="),
           std::string("RANK=-1 LOCAL_RANK=-1 WORLD_SIZE=-1"),
           std::string("SLURM_JOB_ID=77 SLURM_NTASKS=16"),
           sbatch,
           sbatch + "MASTER_ADDR=head MASTER_PORT=29500 WORLD_SIZE=16",
           sbatch + "SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=16",
           all + "SHARDKEEP_ALONE=1",
           std::string("RANK=x SHARDKEEP_ALONE=1"),
       }) {
    EXPECT_EQ(PlaceIn(assignments), Place(Launcher::kNone, 0, 1, 0)) << assignments;
  }
}

TEST(LauncherTest, OnlyRankNeedsNoAddress) {
  for (const std::string& assignments : std::vector<std::string>{
           "RANK=0 WORLD_SIZE=1", "WORLD_SIZE=1 LOCAL_RANK=-1", "OMPI_COMM_WORLD_SIZE=1",
           "PMI_SIZE=1", srun_of_one, srun_of_one + "PMIX_RANK=0"}) {
    EXPECT_EQ(Discover(assignments).world_size, 1) << assignments;
  }
}

TEST(LauncherTest, ReadsTorchrun) {
  EXPECT_EQ(PlaceIn(torchrun), Place(Launcher::kTorchrun, 5, 8, 1));
  const Launch launch = Discover(torchrun + "GLOO_SOCKET_IFNAME=ib0,ib1");
  EXPECT_EQ(launch.address, "head");
  EXPECT_EQ(launch.port, 29500);
  EXPECT_TRUE(launch.port_is_agent_store);
  EXPECT_TRUE(launch.spans_hosts);
  EXPECT_EQ(launch.interface, "ib0");
  EXPECT_EQ(Discover(torchrun + "MASTER_ADDR=[::1]").address, "::1");
  EXPECT_FALSE(Discover(torchrun + "TORCHELASTIC_USE_AGENT_STORE=False").port_is_agent_store);
  EXPECT_EQ(PlaceIn("RANK=1 WORLD_SIZE=2 MASTER_ADDR=head MASTER_PORT=1"),
            Place(Launcher::kTorchrun, 1, 2, -1));
}

TEST(LauncherTest, OwnPortAvoidsTheAgentsStore) {
  const Launch launch = Discover(torchrun + "SHARDKEEP_PORT=4000");
  EXPECT_EQ(launch.port, 4000);
  EXPECT_FALSE(launch.port_is_agent_store);
}

TEST(LauncherTest, JobsAndRestartsHaveDifferentNames) {
  const std::string one_host = torchrun + "LOCAL_WORLD_SIZE=8 ";
  std::set<std::string> jobs;
  for (const std::string& each :
       {one_host, one_host + "TORCHELASTIC_RUN_ID=other", one_host + "TORCHELASTIC_RESTART_COUNT=1",
        srun, srun + "SLURM_STEP_ID=3", srun + "SLURM_JOB_ID=78"}) {
    EXPECT_TRUE(jobs.insert(Discover(each).job).second) << each;
  }
}

TEST(LauncherTest, HostsThatCountRestartsDifferentlyStillMeet) {
  EXPECT_EQ(Discover(torchrun).job, Discover(torchrun + "TORCHELASTIC_RESTART_COUNT=1").job);
}

TEST(LauncherTest, SaysOnlyWhatTheLauncherKnowsOfHosts) {
  const auto hosts = [](const std::string& assignments) {
    const Launch launch = Discover(assignments);
    return std::pair(launch.has_one_host, launch.is_on_later_host);
  };
  EXPECT_EQ(hosts(torchrun + "GROUP_RANK=0"), std::pair(false, false));
  EXPECT_EQ(hosts(torchrun + "GROUP_RANK=1"), std::pair(false, true));
  EXPECT_EQ(hosts(torchrun + "LOCAL_WORLD_SIZE=8"), std::pair(true, false));
  EXPECT_EQ(hosts(torchrun + "LOCAL_WORLD_SIZE="), std::pair(false, false));
  EXPECT_EQ(hosts(srun + "SLURM_NODEID=1"), std::pair(false, true));
  EXPECT_EQ(hosts(srun + "SLURM_STEP_NUM_NODES=1"), std::pair(true, false));
}

TEST(LauncherTest, ReadsTheHostTimeout) {
  for (const std::string& each : {torchrun, srun}) {
    EXPECT_EQ(Discover(each).host_timeout.count(), 120);
    EXPECT_EQ(Discover(each + "SHARDKEEP_HOST_TIMEOUT=600").host_timeout.count(), 600);
    EXPECT_TRUE(IsRefused(each + "SHARDKEEP_HOST_TIMEOUT=0", {"SHARDKEEP_HOST_TIMEOUT", "from 2"}));
  }
}

TEST(LauncherTest, ReadsTheStepOfSrunAndNotTheAllocation) {
  EXPECT_EQ(PlaceIn(srun), Place(Launcher::kSlurm, 3, 4, 1));
  const Launch launch = Discover(srun);
  EXPECT_EQ(launch.address, "gpu07");
  EXPECT_TRUE(launch.spans_hosts);
  EXPECT_EQ(launch.port, Discover(srun + "SLURM_PROCID=0").port);
  EXPECT_NE(launch.port, Discover(srun + "SLURM_STEP_ID=3").port);
  EXPECT_NE(launch.port, Discover(srun + "SLURM_JOB_ID=78").port);

  const Launch chosen = Discover(srun + "MASTER_ADDR=gpu07-ib MASTER_PORT=1234");
  EXPECT_EQ(chosen.address, "gpu07-ib");
  EXPECT_EQ(chosen.port, 1234);
}

TEST(LauncherTest, FindsTheFirstHostOfACompressedList) {
  for (const auto& [list, host] : {std::pair("n1", "n1"),
                                   {"a-1,b-2", "a-1"},
                                   {"gpu[003-005,009],login", "gpu003"},
                                   {"gpu[9,11-12]", "gpu9"},
                                   {"login,gpu[1-2]", "login"},
                                   {"r[2-3]n[07].ib", "r2n07.ib"}}) {
    EXPECT_EQ(Discover(srun + "SLURM_STEP_NODELIST=" + list).address, host);
  }
  for (const char* list : {"gpu[1-2", "gpu[]", "gpu[a-b]", "gpu1]", ",gpu"}) {
    EXPECT_TRUE(IsRefused(srun + "SLURM_STEP_NODELIST=" + list, {"SLURM_STEP_NODELIST", list}));
  }
}

TEST(LauncherTest, ReadsMpiLaunchers) {
  EXPECT_EQ(PlaceIn(mpirun), Place(Launcher::kMpi, 3, 6, 0));
  EXPECT_EQ(PlaceIn("PMI_RANK=1 PMI_SIZE=2"), Place(Launcher::kMpi, 1, 2, -1));
  EXPECT_EQ(PlaceIn("PMIX_RANK=1"), Place(Launcher::kMpi, 1, 0, -1));
}

TEST(LauncherTest, SrunMeansMpiOnlyWithPmix) {
  EXPECT_EQ(PlaceIn(srun + "PMIX_RANK=3 PMIX_NAMESPACE=slurm.pmix.77.2"),
            Place(Launcher::kMpi, 3, 4, 1));
  EXPECT_EQ(PlaceIn(srun + "PMI_RANK=3 PMI_SIZE=4"), Place(Launcher::kSlurm, 3, 4, 1));
  EXPECT_TRUE(Discover(srun + "PMI_RANK=3 PMI_SIZE=4").offers_mpi);
  EXPECT_FALSE(Discover(srun).offers_mpi);
}

TEST(LauncherTest, InnermostLauncherWins) {
  for (const std::string& outer : {sbatch, srun, srun + "PMIX_RANK=3", srun_of_one, mpirun}) {
    EXPECT_EQ(PlaceIn(outer + torchrun), PlaceIn(torchrun)) << outer;
  }
  for (const std::string& outer : {sbatch, srun, srun_of_one}) {
    EXPECT_EQ(PlaceIn(outer + mpirun), PlaceIn(mpirun)) << outer;
    EXPECT_EQ(PlaceIn(outer + "PMI_RANK=2 PMI_SIZE=4 MPI_LOCALRANKID=0"),
              Place(Launcher::kMpi, 2, 4, 0));
    EXPECT_EQ(PlaceIn(outer + "PMIX_RANK=9 PMIX_NAMESPACE=prterun"),
              Place(Launcher::kMpi, 9, 0, -1));
    // This is the environment under a script that starts several ranks in each task.
    EXPECT_EQ(PlaceIn(outer + torchrun + "TORCHELASTIC_RUN_ID="), PlaceIn(torchrun));
  }
  EXPECT_EQ(PlaceIn(srun + "PMIX_RANK=3" + torchrun + "TORCHELASTIC_RUN_ID="), PlaceIn(torchrun));
  const std::string only_worker = torchrun + "RANK=0 WORLD_SIZE=1 LOCAL_RANK=0 ";
  EXPECT_EQ(PlaceIn(only_worker + mpirun), PlaceIn(mpirun));
  EXPECT_EQ(PlaceIn(srun + only_worker), Place(Launcher::kTorchrun, 0, 1, 0));
}

TEST(LauncherTest, VariablesThatAScriptExportedGiveWayToALauncher) {
  for (const char* exported : {"WORLD_SIZE=4", "RANK=0 WORLD_SIZE=1", "RANK=3 WORLD_SIZE=4"}) {
    EXPECT_EQ(PlaceIn(srun + exported), PlaceIn(srun)) << exported;
    EXPECT_EQ(PlaceIn(mpirun + exported), PlaceIn(mpirun)) << exported;
  }
}

TEST(LauncherTest, UserCanChoose) {
  EXPECT_EQ(PlaceIn(all + "SHARDKEEP_LAUNCHER=mpi"), PlaceIn(mpirun));
  EXPECT_EQ(PlaceIn(all + "SHARDKEEP_LAUNCHER=slurm"), PlaceIn(srun));
  EXPECT_EQ(PlaceIn(all + "SHARDKEEP_LAUNCHER=torchrun"), PlaceIn(torchrun));
  EXPECT_TRUE(IsRefused("SHARDKEEP_LAUNCHER=pbs", {"'pbs'", "'slurm'"}));
  EXPECT_TRUE(IsRefused("SHARDKEEP_LAUNCHER=slurm", {"lacks SLURM_PROCID"}));
}

TEST(LauncherTest, HalfAnEnvironmentIsAnError) {
  EXPECT_TRUE(IsRefused("RANK=0 WORLD_SIZE=2", {"has RANK, WORLD_SIZE", "SHARDKEEP_ALONE=1",
                                                "lacks MASTER_ADDR, MASTER_PORT"}));
  EXPECT_TRUE(IsRefused("WORLD_SIZE=2", {"lacks RANK"}));
  EXPECT_TRUE(IsRefused("RANK=0", {"lacks WORLD_SIZE"}));
  for (const std::string name : {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}) {
    EXPECT_TRUE(IsRefused(torchrun + name + "=", {"lacks " + name}));
  }
  for (const std::string name : {"SLURM_PROCID", "SLURM_STEP_NODELIST", "SLURM_JOB_ID"}) {
    EXPECT_TRUE(IsRefused(srun + name + "=", {"lacks " + name}));
  }
  EXPECT_TRUE(IsRefused("SLURM_PROCID=1", {"lacks SLURM_STEP_NUM_TASKS"}));
  EXPECT_TRUE(IsRefused("OMPI_COMM_WORLD_RANK=1", {"lacks OMPI_COMM_WORLD_SIZE"}));
  EXPECT_TRUE(IsRefused("OMPI_COMM_WORLD_SIZE=2", {"lacks OMPI_COMM_WORLD_RANK"}));
  EXPECT_TRUE(IsRefused("PMI_RANK=1", {"lacks PMI_SIZE"}));
}

TEST(LauncherTest, NonsenseIsAnError) {
  EXPECT_TRUE(IsRefused(torchrun + "RANK=8", {"RANK is 8", "WORLD_SIZE, which is 8"}));
  EXPECT_TRUE(IsRefused(torchrun + "RANK=-2", {"RANK is '-2'"}));
  EXPECT_TRUE(IsRefused(torchrun + "LOCAL_RANK=8", {"LOCAL_RANK is 8"}));
  EXPECT_TRUE(IsRefused(torchrun + "WORLD_SIZE=0", {"WORLD_SIZE is '0'"}));
  EXPECT_TRUE(IsRefused(torchrun + "WORLD_SIZE=99999999999", {"WORLD_SIZE is '99999999999'"}));
  EXPECT_TRUE(IsRefused(torchrun + "MASTER_PORT=65536", {"MASTER_PORT", "1 to 65535"}));
}

}  // namespace
}  // namespace shardkeep::testing
