#include "ckpt/dist/launcher.h"

#include <unistd.h>

#include <algorithm>
#include <limits>
#include <optional>
#include <string_view>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"

namespace shardkeep {
namespace {

using Names = std::initializer_list<std::string_view>;

constexpr int kMaxInt = std::numeric_limits<int>::max();
constexpr std::string_view kWayOut = "set SHARDKEEP_ALONE=1 to run as one process";

class Variables {
 public:
  explicit Variables(const Environment& environment) : environment_(environment) {}

  std::string_view Text(std::string_view name) const {
    const auto found = environment_.find(name);
    if (found == environment_.end()) return {};
    // Training scripts set these variables to -1 to mean "not distributed".
    const bool may_be_off = name == "RANK" || name == "LOCAL_RANK" || name == "WORLD_SIZE";
    return may_be_off && found->second == "-1" ? std::string_view() : found->second;
  }
  bool Has(std::string_view name) const { return !Text(name).empty(); }
  bool HasAny(Names names) const { return Has(FirstOf(names)); }

  // Returns the first of `names` that is set, or the first of all if none is.
  std::string_view FirstOf(Names names) const {
    const auto* found = std::ranges::find_if(names, [&](auto name) { return Has(name); });
    return found == names.end() ? *names.begin() : *found;
  }

  int Number(std::string_view name, int least, int most = kMaxInt) const {
    const std::optional<int64_t> value = ParseDecimal(Trimmed(Text(name)));
    if (!value || *value < least || *value > most) {
      Fail(ErrorKind::kInvalidArgument, "{} is {}, but must be a number from {} to {}.", name,
           Quoted(Text(name)), least, most);
    }
    return static_cast<int>(*value);
  }
  int NumberOr(std::string_view name, int fallback) const {
    return Has(name) ? Number(name, 0) : fallback;
  }
  int Port(std::string_view name) const { return Number(name, 1, 65535); }

  void Require(std::string_view launcher, Names names) const {
    std::string present;
    std::string missing;
    for (const std::string_view name : names) {
      std::string& list = Has(name) ? present : missing;
      list += fmt::format("{}{}", list.empty() ? "" : ", ", name);
    }
    if (missing.empty()) return;
    Fail(ErrorKind::kInvalidArgument,
         "the environment of {} is incomplete: it {}lacks {}. Set what is missing, or {}.",
         launcher, present.empty() ? "" : fmt::format("has {} but ", present), missing, kWayOut);
  }

 private:
  const Environment& environment_;
};

Launch Place(const Variables& variables, Launcher launcher, std::string_view launcher_name,
             std::string_view rank, std::string_view size, std::string_view local_rank) {
  // In a job of one rank, the variable for the rank may be missing.
  if (variables.Text(size) != "1") variables.Require(launcher_name, {rank, size});
  Launch launch{.launcher = launcher,
                .rank = variables.NumberOr(rank, 0),
                .world_size = variables.Number(size, 1)};
  launch.local_rank = variables.NumberOr(local_rank, launch.world_size == 1 ? 0 : -1);
  for (const std::string_view name : {rank, local_rank}) {
    if (variables.NumberOr(name, 0) < launch.world_size) continue;
    Fail(ErrorKind::kInvalidArgument, "{} is {}, but must be less than {}, which is {}.", name,
         variables.Text(name), size, launch.world_size);
  }
  return launch;
}

std::string MasterAddress(const Variables& variables) {
  std::string_view address = Trimmed(variables.Text("MASTER_ADDR"));
  if (address.starts_with('[') && address.ends_with(']')) {
    address = address.substr(1, address.size() - 2);
  }
  return std::string(address);
}

// As in PyTorch, GLOO_SOCKET_IFNAME may be a list. The first interface is enough for our small
// messages.
std::string ChosenInterface(const Variables& variables) {
  const std::string_view list = variables.Text("GLOO_SOCKET_IFNAME");
  return std::string(list.substr(0, list.find(',')));
}

void ReadHostTimeout(const Variables& variables, Launch& launch) {
  constexpr std::string_view kName = "SHARDKEEP_HOST_TIMEOUT";
  constexpr int kDaySeconds = 86'400;
  if (!variables.Has(kName)) return;
  launch.host_timeout = std::chrono::seconds(variables.Number(kName, 2, kDaySeconds));
}

Launch FromTorchrun(const Variables& variables) {
  const std::string_view port = variables.FirstOf({"SHARDKEEP_PORT", "MASTER_PORT"});
  if (variables.Text("WORLD_SIZE") != "1") {
    variables.Require("torchrun", {"RANK", "WORLD_SIZE", "MASTER_ADDR",
                                   variables.Has(port) ? port : "MASTER_PORT"});
  }
  Launch launch =
      Place(variables, Launcher::kTorchrun, "torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK");
  if (launch.world_size == 1) return launch;
  launch.address = MasterAddress(variables);
  launch.port = variables.Port(port);
  launch.port_is_agent_store =
      port == "MASTER_PORT" && variables.Text("TORCHELASTIC_USE_AGENT_STORE") == "True";
  launch.spans_hosts =
      variables.NumberOr("LOCAL_WORLD_SIZE", launch.world_size) < launch.world_size;
  launch.has_one_host = variables.Has("LOCAL_WORLD_SIZE") && !launch.spans_hosts;
  launch.is_on_later_host = launch.spans_hosts && variables.NumberOr("GROUP_RANK", 0) > 0;
  launch.job = fmt::format("torchrun/{}", variables.Text("TORCHELASTIC_RUN_ID"));
  // Each host's agent counts only the restarts that its own workers caused, so hosts may disagree.
  if (!launch.spans_hosts) {
    launch.job += fmt::format("/{}", variables.Text("TORCHELASTIC_RESTART_COUNT"));
  }
  launch.interface = ChosenInterface(variables);
  ReadHostTimeout(variables, launch);
  return launch;
}

// Returns the first host of a Slurm host list. That of "rack[2-3]-gpu[007,010-012],login" is
// "rack2-gpu007".
std::string FirstHost(std::string_view list) {
  std::string host;
  std::string_view rest = list;
  while (!rest.empty() && rest.front() != ',' && rest.front() != ']') {
    if (rest.front() != '[') {
      host += rest.front();
      rest.remove_prefix(1);
      continue;
    }
    const size_t close = rest.find(']');
    const std::string_view first = rest.substr(1, rest.find_first_of(",-]") - 1);
    if (close == std::string_view::npos || !ParseDecimal(first)) break;
    host += first;
    rest.remove_prefix(close + 1);
  }
  if (host.empty() || !(rest.empty() || rest.front() == ',')) {
    Fail(ErrorKind::kInvalidArgument,
         "SLURM_STEP_NODELIST is {}, which is not a list of hosts. Set MASTER_ADDR to the host of "
         "rank 0.",
         Quoted(list));
  }
  return host;
}

std::string_view SlurmStep(const Variables& variables) {
  return variables.Text(variables.FirstOf({"SLURM_STEP_ID", "SLURM_STEPID"}));
}

std::string_view SlurmSizeName(const Variables& variables) {
  return variables.FirstOf({"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS"});
}

// The shell of sbatch or salloc has SLURM_PROCID=0 and the allocation's SLURM_NTASKS, yet is one
// process. It belongs to no step, or to one with a reserved number.
bool IsSrunTask(const Variables& variables) {
  constexpr int64_t kFirstReservedStep = 0xfffffff0;
  if (const std::string_view step = SlurmStep(variables); !step.empty()) {
    return ParseDecimal(step).value_or(kFirstReservedStep) < kFirstReservedStep;
  }
  return variables.HasAny({"SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST"}) ||
         variables.NumberOr("SLURM_PROCID", 0) > 0;
}

// Returns a port below those that Linux hands out, which differs between neighbouring jobs and
// steps.
int PortOfStep(std::string_view job, std::string_view step) {
  constexpr int64_t kFirst = 20'000;
  constexpr int64_t kCount = 9'000;
  const auto part = [](std::string_view text) { return ParseDecimal(text).value_or(0) % kCount; };
  return static_cast<int>(kFirst + (part(job) * 61 + part(step)) % kCount);
}

Launch FromSrun(const Variables& variables) {
  Launch launch = Place(variables, Launcher::kSlurm, "srun", "SLURM_PROCID",
                        SlurmSizeName(variables), "SLURM_LOCALID");
  launch.offers_mpi = variables.HasAny({"PMIX_RANK", "PMI_RANK"});
  if (launch.world_size == 1) return launch;

  // SLURM_LAUNCH_NODE_IPADDR would not do, because srun itself may run on a login node.
  const std::string_view host = variables.FirstOf({"MASTER_ADDR", "SLURM_STEP_NODELIST"});
  const std::string_view port = variables.FirstOf({"SHARDKEEP_PORT", "MASTER_PORT"});
  const std::string_view job = variables.FirstOf({"SLURM_JOB_ID", "SLURM_JOBID"});
  if (!variables.Has(host)) variables.Require("srun", {"SLURM_PROCID", "SLURM_STEP_NODELIST"});
  if (!variables.Has(port)) variables.Require("srun", {"SLURM_PROCID", job});
  launch.address =
      host == "MASTER_ADDR" ? MasterAddress(variables) : FirstHost(variables.Text(host));
  launch.port = variables.Has(port) ? variables.Port(port)
                                    : PortOfStep(variables.Text(job), SlurmStep(variables));
  launch.spans_hosts = variables.NumberOr("SLURM_STEP_NUM_NODES", 1) > 1;
  launch.has_one_host = !launch.spans_hosts;
  launch.is_on_later_host = launch.spans_hosts && variables.NumberOr("SLURM_NODEID", 0) > 0;
  launch.job = fmt::format("slurm/{}/{}", variables.Text(job), SlurmStep(variables));
  launch.interface = ChosenInterface(variables);
  ReadHostTimeout(variables, launch);
  return launch;
}

// mpirun starts its daemons with srun, so its ranks inherit a step that is not about them.
std::optional<Launch> FromMpiLauncher(const Variables& variables) {
  Launch launch;
  if (variables.HasAny({"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"})) {
    launch = Place(variables, Launcher::kMpi, "mpirun", "OMPI_COMM_WORLD_RANK",
                   "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK");
  } else if (variables.Has("PMI_RANK") && variables.Has("MPI_LOCALRANKID")) {
    // The launcher is MPICH's mpiexec, even if it runs within another launcher.
    launch = Place(variables, Launcher::kMpi, "mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID");
  } else if (variables.Has("PMIX_RANK")) {
    const std::string_view space = variables.Text("PMIX_NAMESPACE");
    if (IsSrunTask(variables) && (space.empty() || space.starts_with("slurm"))) {
      launch = FromSrun(variables);
    } else {
      launch = {.rank = variables.Number("PMIX_RANK", 0), .world_size = 0, .local_rank = -1};
    }
  } else if (variables.HasAny({"PMI_RANK", "PMI_SIZE"})) {
    // srun --mpi=pmi2 sets these too, but few builds of Open MPI can start from it.
    const std::string_view size = variables.Text("PMI_SIZE");
    if (IsSrunTask(variables) && (size.empty() || size == variables.Text(SlurmSizeName(variables))))
      return std::nullopt;
    launch = Place(variables, Launcher::kMpi, "mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID");
  } else {
    return std::nullopt;
  }
  launch.launcher = Launcher::kMpi;
  launch.offers_mpi = true;
  return launch;
}

Launch FromChosenLauncher(const Variables& variables, std::string_view choice) {
  if (choice == "torchrun") return FromTorchrun(variables);
  if (choice == "slurm") return FromSrun(variables);
  if (choice != "mpi") {
    Fail(ErrorKind::kInvalidArgument,
         "SHARDKEEP_LAUNCHER is {}, but must be 'torchrun', 'slurm' or 'mpi'.", Quoted(choice));
  }
  return FromMpiLauncher(variables).value_or(
      Launch{.launcher = Launcher::kMpi, .world_size = 0, .local_rank = -1, .offers_mpi = true});
}

}  // namespace

Launch DiscoverLaunch(const Environment& environment) {
  const Variables variables(environment);
  if (variables.Text("SHARDKEEP_ALONE") == "1") return {};
  if (const std::string_view choice = variables.Text("SHARDKEEP_LAUNCHER"); !choice.empty()) {
    return FromChosenLauncher(variables, choice);
  }
  // Other launchers start torchrun, one per host, and not the other way round.
  const bool has_mark = variables.Has("TORCHELASTIC_RUN_ID");
  if (has_mark && variables.Text("WORLD_SIZE") != "1") return FromTorchrun(variables);

  // Job scripts and container images export RANK and WORLD_SIZE too, so without TORCHELASTIC_RUN_ID
  // they give way to a launcher that accounts for as many ranks.
  const std::optional<Launch> mpi = FromMpiLauncher(variables);
  const bool is_srun = IsSrunTask(variables) && (!mpi || mpi->job.starts_with("slurm/"));
  if (mpi && !is_srun && (mpi->world_size != 1 || !variables.Has("RANK"))) return *mpi;
  if (has_mark) return FromTorchrun(variables);
  if (is_srun) {
    const int tasks = variables.NumberOr(SlurmSizeName(variables), 0);
    const bool has_more_ranks =
        variables.Has("RANK") && variables.NumberOr("WORLD_SIZE", 2) > tasks;
    if (has_more_ranks && (tasks == 1 || variables.Has("WORLD_SIZE")))
      return FromTorchrun(variables);
    return mpi ? *mpi : FromSrun(variables);
  }
  // A batch script exports WORLD_SIZE for the tasks that it is about to start.
  const bool in_allocation = variables.HasAny({"SLURM_JOB_ID", "SLURM_JOBID"});
  if (variables.Has("RANK") || (variables.Has("WORLD_SIZE") && !in_allocation)) {
    return FromTorchrun(variables);
  }
  return {};
}

void ReadGlooVariables(const Environment& environment, Launch& launch) {
  const Variables variables(environment);
  launch.interface = ChosenInterface(variables);
  ReadHostTimeout(variables, launch);
}

Environment ProcessEnvironment() {
  Environment environment;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (const size_t equals = text.find('='); equals != std::string_view::npos) {
      environment.emplace(text.substr(0, equals), text.substr(equals + 1));
    }
  }
  return environment;
}

}  // namespace shardkeep
