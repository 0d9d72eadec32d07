// This file has stand-ins for NCCL, for ranks that are threads of one process. They are as strict
// as NCCL's manual. A call, even a send, holds its stream until all its ranks have reached it, so
// transfers that would need ncclGroupStart deadlock. Only blocking communicators are served. Their
// start, their end and the first call of each kind between two ranks wait for those ranks on the
// host. The emulated host has an NVSwitch, whose sums start at another rank each time.
#include <nccl.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <tuple>
#include <utility>

#include "tests/cuda/emulator/machine.h"
#include "tests/cuda/emulator/nccl_environment.h"
#include "train/device/bf16.h"

using namespace shardkeep::emulator;

namespace {

enum class Kind : uint8_t { kAllReduce, kReduceScatter, kAllGather, kTransfer };

struct Call {
  Kind kind;
  const void* from;
  void* to;
  size_t count;
  ncclDataType_t type;
  Place place = {};

  int64_t bytes() const {
    const int size = type == ncclUint8 ? 1 : type == ncclBfloat16 ? 2 : type == ncclFloat32 ? 4 : 8;
    return static_cast<int64_t>(count) * size;
  }
};

// The calls that make up one operation: one for each rank, or the sender's and the receiver's.
struct Meeting {
  std::map<int, Call> calls;
  bool is_done = false;
};

using Route = std::pair<int, int>;  // The ranks of the sender and the receiver.
constexpr Route kAllRanks = {-1, -1};

struct Clique {
  int size = 0;
  std::map<int, int> devices;  // The device of each rank.
  std::set<int> aborted;
  std::set<int> finalized;
  std::map<std::pair<Route, Kind>, std::set<int>> connected;  // The ranks that have made each call.
  bool sums_in_switch = false;
  int sums_so_far = 0;
  std::map<std::pair<Route, int64_t>, std::shared_ptr<Meeting>> meetings;
};

std::map<int64_t, std::shared_ptr<Clique>>& Cliques() {
  static auto* const cliques = new std::map<int64_t, std::shared_ptr<Clique>>;
  return *cliques;
}

// Adds the input of `call` to `sum`. In BF16 each addition rounds, as each hop of a ring does.
void AddTo(std::byte* sum, const Call& call, int64_t size_bytes) {
  using shardkeep::train::WidenBf16;
  const auto add = [&]<typename T>(T* to, const auto& plus) {
    const auto* const terms = static_cast<const T*>(call.from);
    for (size_t i = 0; i < size_bytes / sizeof(T); ++i) to[i] = plus(to[i], terms[i]);
  };
  if (call.type == ncclFloat32) add(reinterpret_cast<float*>(sum), std::plus());
  if (call.type == ncclFloat64) add(reinterpret_cast<double*>(sum), std::plus());
  if (call.type != ncclBfloat16) return;
  add(reinterpret_cast<uint16_t*>(sum), [](uint16_t a, uint16_t b) {
    return shardkeep::train::RoundToBf16(WidenBf16(a) + WidenBf16(b));
  });
}

// Carries out an operation. A sum starts with the term of `first_rank`.
void Perform(const std::map<int, Call>& calls, int first_rank) {
  const Call& first = calls.at(0);
  const int64_t part = first.bytes();
  if (first.kind == Kind::kTransfer) {
    std::memcpy(calls.at(1).to, first.from, part);
    return;
  }
  std::vector<std::byte> whole(first.kind == Kind::kAllReduce ? part : part * calls.size());
  const int size = static_cast<int>(calls.size());
  for (int i = 0; i < size; ++i) {
    const int rank = (first_rank + i) % size;
    const Call& call = calls.at(rank);
    if (first.kind == Kind::kAllGather) {
      std::memcpy(&whole[rank * part], call.from, part);
    } else if (i == 0) {
      std::memcpy(whole.data(), call.from, whole.size());
    } else {
      AddTo(whole.data(), call, std::ssize(whole));
    }
  }
  const bool scatters = first.kind == Kind::kReduceScatter;
  for (const auto& [rank, call] : calls) {
    std::memcpy(call.to, &whole[scatters ? rank * part : 0], scatters ? part : whole.size());
  }
}

}  // namespace

struct ncclComm {  // NOLINT(readability-identifier-naming)
  std::shared_ptr<Clique> clique;
  int rank = 0;
  int device = 0;
  NcclEnvironment environment;
  bool is_in_call = false;
  std::map<Route, int64_t> calls_so_far;
  std::vector<Place> ends;
};

namespace {

// The newest call on a device.
struct NcclLaunch {
  const ncclComm* comm = nullptr;
  Place start;
};

std::map<int, NcclLaunch>& NewestLaunches() {
  static auto* const launches = new std::map<int, NcclLaunch>;
  return *launches;
}

// Blocks the calling thread inside a call on `comm` until `is_ready` holds. It gives up if another
// rank has aborted, but does not notice that the network is down.
ncclResult_t BlockInCall(Lock& lock, ncclComm& comm, const std::function<bool()>& is_ready) {
  Machine& machine = TheMachine();
  machine.changed.notify_all();
  comm.is_in_call = true;
  bool has_come = false;
  machine.changed.wait(lock, [&] {
    if (machine.settings.nccl_calls_hang) return false;
    has_come = is_ready();
    return has_come || !comm.clique->aborted.empty();
  });
  comm.is_in_call = false;
  return has_come ? ncclSuccess : ncclRemoteError;
}

void DeleteCommunicator(ncclComm* comm) {
  if (NewestLaunches()[comm->device].comm == comm) NewestLaunches().erase(comm->device);
  --TheMachine().nccl_communicators;
  TheMachine().changed.notify_all();
  delete comm;
}

// Orders a call of `comm` on `stream` after the device's call before it, as NCCL does if it is told
// to. If it is not, the caller must have done so, and only a shared stream is recognized.
void OrderLaunch(const ncclComm& comm, const std::shared_ptr<Stream>& stream) {
  NcclLaunch& newest = NewestLaunches()[comm.device];
  if (newest.comm != nullptr && newest.comm != &comm && newest.start.stream != stream) {
    if (comm.environment.orders_launches) {
      Enqueue(*stream, [start = newest.start] { return Advance(start); });
    } else {
      Require(newest.start.stream->done > newest.start.tasks,
              "communicators do not run at once unless NCCL orders their launches");
    }
  }
  newest = {&comm, {stream, stream->end()}};
}

bool IsUsable(ncclComm& comm) {
  return Require(!comm.is_in_call && !comm.clique->finalized.contains(comm.rank),
                 "a communicator is ready when it is called") &&
         Require(comm.device == CurrentDevice(), "a communicator is used on its own device");
}

bool HasSoundBuffers(const ncclComm& comm, const Call& call) {
  const int64_t part = call.bytes();
  const int64_t from_bytes = call.kind == Kind::kReduceScatter ? part * comm.clique->size : part;
  const int64_t to_bytes = call.kind == Kind::kAllGather ? part * comm.clique->size : part;
  const int64_t apart = reinterpret_cast<intptr_t>(call.to) - reinterpret_cast<intptr_t>(call.from);
  const int64_t in_place = call.kind == Kind::kReduceScatter ? comm.rank * part
                           : call.kind == Kind::kAllGather   ? -comm.rank * part
                                                             : 0;
  return Require((call.from == nullptr || IsAllocated(call.from, from_bytes, CurrentDevice())) &&
                     (call.to == nullptr || IsAllocated(call.to, to_bytes, CurrentDevice())),
                 "NCCL's buffers are in device memory, and as long as the count says") &&
         Require(apart == in_place || apart >= from_bytes || -apart >= to_bytes,
                 "NCCL's buffers are apart, or in place at the rank's own offset");
}

bool Attend(Clique& clique, int rank, Meeting& meeting, size_t parties) {
  if (meeting.is_done || clique.aborted.contains(rank)) return true;
  if (meeting.calls.size() < parties || !clique.aborted.empty() ||
      TheMachine().settings.network_is_down) {
    return false;
  }
  for (const auto& [party, call] : meeting.calls) {
    if (!Advance(call.place)) return false;
  }
  Perform(meeting.calls, clique.sums_in_switch ? clique.sums_so_far++ : 0);
  return meeting.is_done = true;
}

ncclResult_t Issue(ncclComm& comm, Call call, Route route, cudaStream_t handle) {
  Lock lock = LockMachine();
  ++TheMachine().nccl_calls[CurrentDevice()];
  const std::shared_ptr<Stream> stream = FindStream(handle);
  if (!stream || !IsUsable(comm)) return ncclInvalidArgument;
  Clique& clique = *comm.clique;
  const bool is_transfer = route != kAllRanks;
  if (is_transfer &&
      !Require(route.first != route.second && std::min(route.first, route.second) >= 0 &&
                   std::max(route.first, route.second) < clique.size,
               "a transfer outside a group call is between two ranks")) {
    return ncclInvalidUsage;
  }
  const size_t parties = is_transfer ? 2 : clique.size;
  std::set<int>& connected = clique.connected[{route, call.kind}];
  connected.insert(comm.rank);
  // A rank that ends its communicator without having made the call closes its sockets.
  const auto has_left = [&] {
    return std::ranges::any_of(clique.finalized, [&](int rank) {
      return !connected.contains(rank) &&
             (!is_transfer || rank == route.first || rank == route.second);
    });
  };
  BlockInCall(lock, comm, [&] { return connected.size() == parties || has_left(); });
  if (connected.size() < parties) return ncclRemoteError;
  if (!HasSoundBuffers(comm, call)) return ncclInvalidArgument;

  const auto key = std::pair(route, comm.calls_so_far[route]++);
  if (!clique.meetings.contains(key)) clique.meetings[key] = std::make_shared<Meeting>();
  const std::shared_ptr<Meeting> meeting = clique.meetings[key];
  for (const auto& [party, other] : meeting->calls) {
    meeting->is_done |= !Require(
        std::tie(other.kind, other.count, other.type) == std::tie(call.kind, call.count, call.type),
        "all ranks make the same calls in the same order");
  }
  OrderLaunch(comm, stream);
  call.place = {stream, stream->end()};
  meeting->calls.emplace(is_transfer ? int{call.to != nullptr} : comm.rank, call);
  if (meeting->calls.size() == parties) clique.meetings.erase(key);
  stream->has_nccl = true;
  Enqueue(*stream, [all = comm.clique, rank = comm.rank, meeting, parties] {
    return Attend(*all, rank, *meeting, parties);
  });
  comm.ends.push_back({stream, stream->end()});
  return ncclSuccess;
}

ncclResult_t Sum(ncclComm& comm, const Call& call, ncclRedOp_t op, cudaStream_t stream) {
  if (op != ncclSum || call.type == ncclUint8) return ncclInvalidArgument;
  return Issue(comm, call, kAllRanks, stream);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote process exited or there was a network error"
                                   : "the emulator refuses";
}

const char* ncclGetLastError(ncclComm_t) { return ""; }

ncclResult_t ncclGetVersion(int* version) {
  const Lock lock = LockMachine();
  *version = TheMachine().settings.nccl_version;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const Lock lock = LockMachine();
  const int64_t number = std::ssize(Cliques()) + 1;
  Cliques()[number] = std::make_shared<Clique>();
  std::memcpy(id->internal, &number, sizeof number);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  Lock lock = LockMachine();
  int64_t number = 0;
  std::memcpy(&number, id.internal, sizeof number);
  if (!Require(
          Cliques().contains(number) && config->size == sizeof *config && config->blocking != 0,
          "ranks of one process share an id, and ask for blocking communicators")) {
    return ncclInvalidArgument;
  }
  const std::shared_ptr<Clique> clique = Cliques()[number];
  for (const auto& [other, device] : clique->devices) {
    if (!Require(other != rank && device != CurrentDevice() && clique->size == size,
                 "each rank has a GPU of its own")) {
      return ncclInvalidUsage;
    }
  }
  clique->size = size;
  clique->devices[rank] = CurrentDevice();
  *comm = new ncclComm{clique, rank, CurrentDevice(), ReadNcclEnvironment()};
  ++TheMachine().nccl_communicators;
  clique->sums_in_switch = (*comm)->environment.sums_in_switch;
  if (!(*comm)->environment.is_blocking) return ncclInProgress;
  return BlockInCall(lock, **comm, [&] { return std::ssize(clique->devices) == clique->size; });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const Lock lock = LockMachine();
  const bool is_cut_off = !comm->clique->aborted.empty() || TheMachine().settings.network_is_down;
  *state = is_cut_off ? ncclRemoteError : ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  Lock lock = LockMachine();
  if (!IsUsable(*comm)) return ncclInvalidUsage;
  comm->clique->finalized.insert(comm->rank);
  return BlockInCall(lock, *comm, [&] {
    return std::ssize(comm->clique->finalized) == comm->clique->size &&
           std::ranges::all_of(comm->ends, Advance);
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const Lock lock = LockMachine();
  Require(!comm->is_in_call && comm->clique->finalized.contains(comm->rank),
          "a communicator has been finalized when it is destroyed");
  DeleteCommunicator(comm);
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  Lock lock = LockMachine();
  Require(comm->device == CurrentDevice(), "a communicator is aborted on its own device");
  if (!Require(!comm->is_in_call, "no thread is inside a communicator that is aborted")) {
    return ncclInvalidUsage;
  }
  comm->clique->aborted.insert(comm->rank);
  TheMachine().changed.notify_all();
  for (const Place& end : comm->ends) Wait(lock, end);
  DeleteCommunicator(comm);
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return Sum(*comm, {Kind::kAllReduce, from, to, count, type}, op, stream);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return Sum(*comm, {Kind::kReduceScatter, from, to, count, type}, op, stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return Issue(*comm, {Kind::kAllGather, from, to, count, type}, kAllRanks, stream);
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return Issue(*comm, {Kind::kTransfer, from, nullptr, count, type}, {comm->rank, peer}, stream);
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return Issue(*comm, {Kind::kTransfer, nullptr, to, count, type}, {peer, comm->rank}, stream);
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
