#include "tests/cuda/two_processes.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <optional>
#include <system_error>
#include <thread>
#include <vector>

#include <fmt/core.h>
#include <gtest/gtest.h>

#include "ckpt/dist/deadline.h"
#include "tests/cuda/pipe_ranks.h"
#include "tests/support/files.h"

namespace shardkeep::testing {
namespace {

constexpr const char* kRankVariable = "SHARDKEEP_TEST_RANK";
constexpr const char* kDirectoryVariable = "SHARDKEEP_TEST_DIRECTORY";

std::string FileOfRank(const std::string& directory, const char* name, int rank) {
  return fmt::format("{}/{}-{}", directory, name, rank);
}

// Returns `strings` as the array that execve takes, which borrows them.
std::vector<char*> PointersTo(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

std::vector<std::string> VariablesOfRank(Environment variables, const std::string& directory,
                                         int rank) {
  variables[kRankVariable] = std::to_string(rank);
  variables[kDirectoryVariable] = variables["TMPDIR"] = directory;
  // GoogleTest's variables could make the rank skip its test, or overwrite this process's report.
  for (const auto& [name, value] : ProcessEnvironment()) {
    const bool is_of_nccl =
        name.starts_with("NCCL_") && name != "NCCL_DEBUG_SUBSYS" && name != "NCCL_DEBUG";
    if (!is_of_nccl && !name.starts_with("GTEST_")) variables.emplace(name, value);
  }
  variables.emplace("NCCL_DEBUG", "WARN");
  std::vector<std::string> entries;
  for (const auto& [name, value] : variables) entries.push_back(fmt::format("{}={}", name, value));
  return entries;
}

// A process that runs the current test as one rank. The destructor kills it if it has not ended.
class RankProcess {
 public:
  RankProcess(const Environment& variables, const std::string& directory, int rank) {
    const ::testing::TestInfo& test = *::testing::UnitTest::GetInstance()->current_test_info();
    std::vector<std::string> arguments = {
        std::filesystem::read_symlink("/proc/self/exe"),
        fmt::format("--gtest_filter={}.{}", test.test_suite_name(), test.name())};
    std::vector<std::string> entries = VariablesOfRank(variables, directory, rank);
    const std::vector<char*> argv = PointersTo(arguments);
    const std::vector<char*> envp = PointersTo(entries);
    const std::string log = FileOfRank(directory, "output", rank);
    Spill(log, "");
    const pid_t parent = getpid();
    id_ = fork();
    if (id_ < 0) throw std::system_error(errno, std::generic_category(), "fork");
    if (id_ > 0) return;
    // The parent may have threads, so the child makes only system calls.
    const int output = open(log.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent && output >= 0 &&
        dup2(output, STDOUT_FILENO) >= 0 && dup2(output, STDERR_FILENO) >= 0) {
      execve(argv[0], argv.data(), envp.data());
    }
    _exit(127);
  }
  RankProcess(const RankProcess&) = delete;
  RankProcess& operator=(const RankProcess&) = delete;
  ~RankProcess() {
    if (status_) return;
    kill(id_, SIGKILL);
    waitpid(id_, nullptr, 0);
  }

  // Returns the status that waitpid gives, or nothing if the process is still running.
  std::optional<int> Poll() {
    if (int status = 0; !status_ && waitpid(id_, &status, WNOHANG) == id_) status_ = status;
    return status_;
  }

 private:
  pid_t id_ = 0;
  std::optional<int> status_;
};

// Returns what is wrong with the way that a rank has ended, or an empty string.
std::string FaultOf(std::optional<int> status, bool has_finished) {
  if (!status) return "did not end in time, and was killed";
  if (WIFSIGNALED(*status)) return fmt::format("died of signal {}", WTERMSIG(*status));
  if (*status != 0) return fmt::format("failed with status {}", WEXITSTATUS(*status));
  return has_finished ? "" : "did not come to the end of its test";
}

}  // namespace

bool IsOneOfTwoProcesses() { return std::getenv(kRankVariable) != nullptr; }

std::string FailureInTwoProcesses(const TwoProcesses& job, const RankBody& body) {
  if (IsOneOfTwoProcesses()) {
    const Environment variables = ProcessEnvironment();
    const int rank = std::stoi(variables.at(kRankVariable));
    const std::string& directory = variables.at(kDirectoryVariable);
    const auto ranks = ConnectThroughPipes(directory + "/pipe", rank);
    body({.communicator = ranks.get(), .threads = 1}, rank);
    Spill(FileOfRank(directory, "finished", rank), "");
    return "";
  }

  const TempDir directory;
  std::array<RankProcess, 2> ranks = {RankProcess(job.variables[0], directory.path(), 0),
                                      RankProcess(job.variables[1], directory.path(), 1)};
  for (Deadline deadline(job.time_limit); !deadline.passed();) {
    const std::optional<int> first = ranks[0].Poll();
    const std::optional<int> second = ranks[1].Poll();
    if (first && second) break;
    // After one rank has failed, the other gets a moment to say what it has seen.
    if (first.value_or(0) != 0 || second.value_or(0) != 0) {
      deadline = deadline.Within(std::chrono::seconds(5));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  std::string faults;
  std::string output;
  for (const int rank : {0, 1}) {
    const bool has_finished =
        std::filesystem::exists(FileOfRank(directory.path(), "finished", rank));
    const std::string fault = FaultOf(ranks.at(rank).Poll(), has_finished);
    if (!fault.empty()) faults += fmt::format("Rank {} {}.\n", rank, fault);
    output += fmt::format("The output of rank {}:\n{}", rank,
                          Slurp(FileOfRank(directory.path(), "output", rank)));
  }
  return faults.empty() ? "" : faults + output;
}

}  // namespace shardkeep::testing
