// The two ends of a transfer first tell each other its size, the receiver after it has posted its
// receive. MPI cannot withdraw a send, so none is started that a peer could take up much later,
// when the memory has gone. Both ends also learn when data is flowing, which is when busy polling
// is worthwhile.
#include "ckpt/dist/mpi_channel.h"

#include <algorithm>
#include <exception>
#include <numeric>
#include <thread>
#include <tuple>
#include <utility>

#include "ckpt/base/bytes.h"
#include "ckpt/dist/deadline.h"
#include "ckpt/dist/mpi_state.h"

namespace shardkeep {
namespace {

using Clock = Deadline::Clock;
using mpi::Check;
using std::chrono::microseconds;

constexpr int kOfferTag = 0;  // Tags the size that the sender offers.
constexpr int kReadyTag = 1;  // Tags the size that the receiver expects.
constexpr int kDataTag = 2;
// A rank that gives up sends this farewell, with the number of transfers that it has finished.
constexpr int kFarewellTag = 3;

constexpr size_t kPartBytes = kGiB;  // MPI counts bytes in an int, so larger transfers go in parts.
constexpr microseconds kSpin(100);
constexpr microseconds kShortestNap(20);
constexpr microseconds kLongestNap(1000);
// A transfer that is slower than this, in bytes per microsecond, gains nothing from a busy core.
constexpr size_t kSlowestRate = 200;
// The time that transfers which are under way get to end after a failure.
constexpr Timeout kDrainTime(1000);

int RankIn(MPI_Comm ranks) {
  int rank = 0;
  MPI_Comm_rank(ranks, &rank);
  return rank;
}

std::vector<int> WorldRanksOf(MPI_Comm ranks) {
  int size = 0;
  MPI_Comm_size(ranks, &size);
  std::vector<int> here(size);
  std::iota(here.begin(), here.end(), 0);
  std::vector<int> there(size);
  MPI_Group group = MPI_GROUP_NULL;
  MPI_Group world = MPI_GROUP_NULL;
  MPI_Comm_group(ranks, &group);
  MPI_Comm_group(MPI_COMM_WORLD, &world);
  MPI_Group_translate_ranks(group, size, here.data(), world, there.data());
  MPI_Group_free(&group);
  MPI_Group_free(&world);
  return there;
}

class MpiChannel final : public PeerChannel {
 public:
  MpiChannel(MPI_Comm ranks, std::shared_ptr<void> owner)
      : PeerChannel(RankIn(ranks), WorldRanksOf(ranks)), ranks_(ranks), owner_(std::move(owner)) {
    notes_->peers.resize(size());
    ListenForFarewell();
  }

  // `ranks_` is left to MPI_Finalize. A farewell may be on its way, and would be delivered to the
  // next communicator that takes its place.
  ~MpiChannel() override {
    int finalized = 0;
    MPI_Finalized(&finalized);
    if (!notes_ || finalized != 0) return;
    if (cancelled_ || mpi::stranded || std::uncaught_exceptions() > exceptions_at_start_) {
      Abandon();
    } else {
      MPI_Cancel(requests_.data());
      MPI_Wait(requests_.data(), MPI_STATUS_IGNORE);
    }
  }

  void Cancel() override { cancelled_ = true; }

 private:
  struct Leg {
    int peer = 0;
    bool is_send = false;
    const std::byte* source = nullptr;
    uint64_t size_bytes = 0;
    uint64_t peer_bytes = 0;
    bool has_met = false;  // Whether `peer_bytes` has arrived.
    bool has_begun = false;
    int open_requests = 0;
  };

  struct Peer {
    int64_t posted = 0;
    int64_t finished = 0;
    std::optional<int64_t> farewell;
  };

  // The channel's own memory that requests point into.
  struct Notes {
    std::vector<Leg> legs;
    std::vector<Peer> peers;
    int64_t farewell = 0;
  };

  enum class Role : uint8_t { kSend, kReceiveSize, kReceiveData, kReceiveFarewell };

  struct Purpose {
    Leg* leg = nullptr;
    Role role = Role::kSend;
  };

  void Transfer(std::span<const Outgoing> sends, std::span<const Incoming> receives,
                const Deadline& deadline) override {
    CheckUsable();
    std::vector<Leg>& legs = notes_->legs;
    legs.clear();
    legs.reserve(sends.size() + receives.size());
    requests_.resize(1);
    purposes_.resize(1);
    for (const auto& [from, bytes] : receives) {
      Leg& leg = legs.emplace_back(Leg{.peer = from, .size_bytes = bytes.size()});
      for (size_t at = 0; at < bytes.size(); at += kPartBytes) {
        Check(MPI_Irecv(&bytes[at], PartAt(leg, at), MPI_BYTE, from, kDataTag, ranks_,
                        NewRequest(leg, Role::kReceiveData)),
              "receive");
      }
      Announce(leg);
    }
    for (const auto& [to, bytes] : sends) {
      Announce(legs.emplace_back(
          Leg{.peer = to, .is_send = true, .source = bytes.data(), .size_bytes = bytes.size()}));
    }
    Finish(deadline);
  }

  static int PartAt(const Leg& leg, size_t at) {
    return static_cast<int>(std::min<size_t>(kPartBytes, leg.size_bytes - at));
  }

  MPI_Request* NewRequest(Leg& leg, Role role) {
    ++leg.open_requests;
    purposes_.push_back({&leg, role});
    return &requests_.emplace_back(MPI_REQUEST_NULL);
  }

  void ListenForFarewell() {
    Check(MPI_Irecv(&notes_->farewell, 1, MPI_INT64_T, MPI_ANY_SOURCE, kFarewellTag, ranks_,
                    requests_.data()),
          "receive");
  }

  void Announce(Leg& leg) {
    ++notes_->peers[leg.peer].posted;
    Check(MPI_Irecv(&leg.peer_bytes, 1, MPI_UINT64_T, leg.peer, leg.is_send ? kReadyTag : kOfferTag,
                    ranks_, NewRequest(leg, Role::kReceiveSize)),
          "receive");
    Check(MPI_Isend(&leg.size_bytes, 1, MPI_UINT64_T, leg.peer, leg.is_send ? kOfferTag : kReadyTag,
                    ranks_, NewRequest(leg, Role::kSend)),
          "send");
  }

  // MPI has no wait that times out or frees the core, so this polls: without a pause while data
  // flows and for a moment after any progress, and then with sleeps that grow with the wait.
  void Finish(const Deadline& deadline) {
    for (Clock::time_point busy_until = Clock::now() + kSpin;;) {
      const bool has_news = Poll();
      const Clock::time_point now = Clock::now();
      if (has_news) busy_until = now + kSpin + microseconds(BeginLegs() / kSlowestRate);
      const auto open = std::ranges::find_if(notes_->legs, &Leg::open_requests);
      if (open == notes_->legs.end()) return;
      CheckUsable();
      if (has_news) continue;
      if (now >= deadline.end()) {
        mpi::lost_touch = true;
        FailLate(open->peer, deadline);
      }
      if (now < busy_until) {
        std::this_thread::yield();
      } else {
        for (const Leg& leg : notes_->legs) {
          if (leg.open_requests > 0) CheckPresent(leg.peer);
        }
        std::this_thread::sleep_for(
            std::clamp<Clock::duration>((now - busy_until) / 8, kShortestNap, kLongestNap));
      }
    }
  }

  bool Poll() {
    done_.resize(requests_.size());
    statuses_.resize(requests_.size());
    int count = 0;
    Check(MPI_Testsome(static_cast<int>(requests_.size()), requests_.data(), &count, done_.data(),
                       statuses_.data()),
          "exchange data");
    for (int i = 0; i < count; ++i) {
      const auto [leg, role] = purposes_[done_[i]];
      if (role == Role::kReceiveFarewell) {
        notes_->peers[statuses_[i].MPI_SOURCE].farewell = notes_->farewell;
        ListenForFarewell();
        continue;
      }
      if (role == Role::kReceiveSize) leg->has_met = true;
      if (--leg->open_requests == 0 && leg->has_begun) ++notes_->peers[leg->peer].finished;
    }
    return count > 0;
  }

  // Starts the transfers whose sizes have arrived, and returns the bytes of those that are under
  // way.
  size_t BeginLegs() {
    size_t flowing_bytes = 0;
    // Sends to one peer must start in order, even if MPI reports their sizes out of it.
    is_held_.assign(size(), false);
    for (Leg& leg : notes_->legs) {
      if (leg.is_send && !leg.has_met) is_held_[leg.peer] = true;
      if (!leg.has_met || (leg.is_send && is_held_[leg.peer])) continue;
      if (!leg.has_begun) Begin(leg);
      if (leg.open_requests > 0) flowing_bytes += leg.size_bytes;
    }
    return flowing_bytes;
  }

  void Begin(Leg& leg) {
    if (leg.peer_bytes != leg.size_bytes) {
      mpi::lost_touch = true;
      if (leg.is_send) FailSizes(rank(), leg.size_bytes, leg.peer, leg.peer_bytes);
      FailSizes(leg.peer, leg.peer_bytes, rank(), leg.size_bytes);
    }
    if (leg.is_send) CheckPresent(leg.peer);  // A peer that has given up has withdrawn its receive.
    leg.has_begun = true;
    for (size_t at = 0; leg.is_send && at < leg.size_bytes; at += kPartBytes) {
      Check(MPI_Isend(leg.source + at, PartAt(leg, at), MPI_BYTE, leg.peer, kDataTag, ranks_,
                      NewRequest(leg, Role::kSend)),
            "send");
    }
    if (leg.open_requests == 0) ++notes_->peers[leg.peer].finished;
  }

  void CheckUsable() const {
    if (cancelled_) FailCancelled();
    if (mpi::stranded) mpi::FailLostTouch();
  }

  // A farewell can overtake data, so it is no failure if the peer had done its part by then.
  void CheckPresent(int rank) const {
    const Peer& peer = notes_->peers[rank];
    if (!peer.farewell || *peer.farewell >= peer.posted) return;
    mpi::lost_touch = true;
    FailGone(rank);
  }

  void Abandon() override {
    if (mpi::stranded || !Withdraw()) {
      mpi::lost_touch = true;
      mpi::stranded = true;
      // MPI's requests still point into this memory, so it must leak.
      std::ignore = notes_.release();
    }
    notes_.reset();
  }

  // Cancels the receives, and sends each peer a farewell. Returns false if some request has not
  // ended.
  bool Withdraw() {
    for (size_t i = 0; i < requests_.size(); ++i) {
      if (requests_[i] == MPI_REQUEST_NULL || purposes_[i].role == Role::kSend) continue;
      MPI_Cancel(&requests_[i]);
    }
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank()) continue;
      MPI_Isend(&notes_->peers[peer].finished, 1, MPI_INT64_T, peer, kFarewellTag, ranks_,
                &requests_.emplace_back(MPI_REQUEST_NULL));
    }
    for (const Deadline grace(kDrainTime); !grace.passed() && !mpi::stranded;) {
      int done = 0;
      MPI_Testall(static_cast<int>(requests_.size()), requests_.data(), &done, MPI_STATUSES_IGNORE);
      if (done != 0) return true;
      std::this_thread::sleep_for(kShortestNap);
    }
    return false;
  }

  MPI_Comm ranks_;
  std::shared_ptr<void> owner_;
  int exceptions_at_start_ = std::uncaught_exceptions();
  std::atomic<bool> cancelled_ = false;
  // `notes_` is null once the channel is abandoned.
  std::unique_ptr<Notes> notes_ = std::make_unique<Notes>();
  // The first request receives farewells, and stays from one call to the next.
  std::vector<MPI_Request> requests_ = {MPI_REQUEST_NULL};
  std::vector<Purpose> purposes_ = {{.role = Role::kReceiveFarewell}};
  std::vector<int> done_;
  std::vector<MPI_Status> statuses_;
  std::vector<bool> is_held_;
};

}  // namespace

std::unique_ptr<PeerChannel> MakeMpiChannel(MPI_Comm ranks, std::shared_ptr<void> owner) {
  return std::make_unique<MpiChannel>(ranks, std::move(owner));
}

}  // namespace shardkeep
