// This file has stand-ins for NCCL, for ranks that are threads of one process. They are as strict
// as NCCL's manual. A call, even a send, holds its stream until all its ranks have reached it, so
// transfers that would need ncclGroupStart deadlock. A call reaches its stream only after
// ncclInProgress has ended.
#include <nccl.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <tuple>
#include <utility>

#include "tests/cuda/emulator/machine.h"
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

void Perform(const std::map<int, Call>& calls) {
  const Call& first = calls.at(0);
  const int64_t part = first.bytes();
  if (first.kind == Kind::kTransfer) {
    std::memcpy(calls.at(1).to, first.from, part);
    return;
  }
  std::vector<std::byte> whole(first.kind == Kind::kAllReduce ? part : part * calls.size());
  for (const auto& [rank, call] : calls) {
    if (first.kind == Kind::kAllGather) {
      std::memcpy(&whole[rank * part], call.from, part);
    } else if (rank == 0) {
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
  std::function<bool()> in_progress;  // Returns true once the pending work has ended.
  std::map<Route, int64_t> calls_so_far;
  std::vector<Place> ends;
};

namespace {

bool IsUsable(ncclComm& comm) {
  return Require(!comm.in_progress && !comm.clique->finalized.contains(comm.rank),
                 "a communicator is ready when it is called") &&
         Require(comm.clique->devices[comm.rank] == CurrentDevice(),
                 "a communicator is used on its own device");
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

bool Attend(const Clique& clique, int rank, Meeting& meeting, size_t parties) {
  if (meeting.is_done || clique.aborted.contains(rank)) return true;
  if (meeting.calls.size() < parties || !clique.aborted.empty() ||
      TheMachine().settings.network_is_down) {
    return false;
  }
  for (const auto& [party, call] : meeting.calls) {
    if (!Advance(call.place)) return false;
  }
  Perform(meeting.calls);
  return meeting.is_done = true;
}

ncclResult_t Issue(ncclComm& comm, Call call, Route route, cudaStream_t handle) {
  const Lock lock = LockMachine();
  ++ThreadCounts().nccl_calls;
  const std::shared_ptr<Stream> stream = FindStream(handle);
  if (!stream || !IsUsable(comm) || !HasSoundBuffers(comm, call)) return ncclInvalidArgument;
  Clique& clique = *comm.clique;
  const bool is_transfer = route != kAllRanks;
  if (is_transfer &&
      !Require(route.first != route.second && std::min(route.first, route.second) >= 0 &&
                   std::max(route.first, route.second) < clique.size,
               "a transfer outside a group call is between two ranks")) {
    return ncclInvalidUsage;
  }
  comm.in_progress = [&comm, &clique, call, route, stream, is_transfer]() mutable {
    const size_t parties = is_transfer ? 2 : clique.size;
    const auto key = std::pair(route, comm.calls_so_far[route]++);
    if (!clique.meetings.contains(key)) clique.meetings[key] = std::make_shared<Meeting>();
    const std::shared_ptr<Meeting> meeting = clique.meetings[key];
    for (const auto& [party, other] : meeting->calls) {
      meeting->is_done |= !Require(std::tie(other.kind, other.count, other.type) ==
                                       std::tie(call.kind, call.count, call.type),
                                   "all ranks make the same calls in the same order");
    }
    call.place = {stream, stream->end()};
    meeting->calls.emplace(is_transfer ? int{call.to != nullptr} : comm.rank, call);
    if (meeting->calls.size() == parties) clique.meetings.erase(key);
    stream->has_nccl = true;
    Enqueue(*stream, [all = comm.clique, rank = comm.rank, meeting, parties] {
      return Attend(*all, rank, *meeting, parties);
    });
    comm.ends.push_back({stream, stream->end()});
    return true;
  };
  return ncclInProgress;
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

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const Lock lock = LockMachine();
  const int64_t number = std::ssize(Cliques()) + 1;
  Cliques()[number] = std::make_shared<Clique>();
  std::memcpy(id->internal, &number, sizeof number);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  const Lock lock = LockMachine();
  int64_t number = 0;
  std::memcpy(&number, id.internal, sizeof number);
  if (!Require(
          Cliques().contains(number) && config->size == sizeof *config && config->blocking == 0,
          "ranks of one process share an id, and do not block")) {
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
  *comm =
      new ncclComm{clique, rank, [clique] { return std::ssize(clique->devices) == clique->size; }};
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const Lock lock = LockMachine();
  if (comm->in_progress && comm->in_progress()) comm->in_progress = nullptr;
  const bool is_cut_off = !comm->clique->aborted.empty() || TheMachine().settings.network_is_down;
  *state = is_cut_off ? ncclRemoteError : comm->in_progress ? ncclInProgress : ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const Lock lock = LockMachine();
  if (!IsUsable(*comm)) return ncclInvalidUsage;
  comm->clique->finalized.insert(comm->rank);
  comm->in_progress = [comm] {
    return std::ssize(comm->clique->finalized) == comm->clique->size &&
           std::ranges::all_of(comm->ends, Advance);
  };
  return ncclInProgress;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const Lock lock = LockMachine();
  Require(!comm->in_progress && comm->clique->finalized.contains(comm->rank),
          "a communicator has been finalized when it is destroyed");
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  Lock lock = LockMachine();
  comm->clique->aborted.insert(comm->rank);
  TheMachine().changed.notify_all();
  for (const Place& end : comm->ends) Wait(lock, end);
  delete comm;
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
