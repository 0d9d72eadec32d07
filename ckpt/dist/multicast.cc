// Each rank has a station for each dimension of the hypercube. A station queues packets, and passes
// each one on to the next lower station of its own corner, of the opposite corner, or of both. The
// ranks work in rounds, in which every two opposite stations swap a list of packets and then the
// packets. A station holds back while a next station is full. The dimensions have a fixed order, so
// these waits form no cycle.
//
// If the number of ranks is no power of two, each missing corner is played by the rank that is
// opposite it in the highest dimension.
#include "ckpt/dist/multicast.h"

#include <algorithm>
#include <array>
#include <bit>
#include <deque>
#include <list>
#include <set>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/digest/crc64.h"

namespace shardkeep {
namespace {

constexpr size_t kMostPacketsInRound = 32;
// A smaller packet counts as this large, which bounds the number of packets in a round.
constexpr int64_t kLeastPacketCost = 128 * kKiB;

int64_t CostOf(const Packet& packet) {
  return std::max(std::ssize(packet.bytes()), kLeastPacketCost);
}

// Returns how many bytes a station of `dimension` passes on in a round. Replicas put twice as many
// bytes on each dimension as on the next higher one.
int64_t RoundBytes(int dimension) {
  return std::max(kMiB, (int64_t{kMostPacketsInRound} * kLeastPacketCost) >> dimension);
}

class Hypercube {
 public:
  explicit Hypercube(int rank_count)
      : rank_count_(rank_count),
        dimensions_(std::bit_width(static_cast<unsigned>(rank_count - 1))) {}

  int dimensions() const { return dimensions_; }
  int RankAt(int corner) const { return corner < rank_count_ ? corner : corner - half(); }

  // Returns the corners that `rank` plays, its own first.
  std::vector<int> CornersOf(int rank) const {
    if (rank < half() && rank + half() >= rank_count_) return {rank, rank + half()};
    return {rank};
  }

  // Returns whether `corner` talks with another rank in `dimension`. It does not if the opposite
  // corner is played by the same rank, or if no packet that is still at either could reach a rank.
  bool HasLink(int corner, int dimension) const {
    return RankAt(corner) != RankAt(corner ^ 1 << dimension) &&
           RoundDown(corner, int64_t{2} << dimension) < rank_count_;
  }

 private:
  int half() const { return (1 << dimensions_) / 2; }

  int rank_count_;
  int dimensions_;
};

// What a station tells the opposite one in each round.
struct PacketList {
  struct Entry {
    uint64_t audience;
    int64_t size_bytes;
    uint64_t checksum;
  };

  uint32_t count = 0;
  uint8_t has_room = 1;  // Whether the sender can take packets in the next round.
  uint8_t is_last = 0;   // Whether the sender will have no more packets.
  uint8_t has_stopped = 0;
  uint8_t unused = 0;
  std::array<Entry, kMostPacketsInRound> entries = {};
};

struct Station {
  int corner = 0;
  int dimension = 0;
  int peer = -1;            // The rank of the opposite station, if there is a link to it.
  Station* next = nullptr;  // The next lower station of this corner, if there is one.
  // The next lower station of the opposite corner, if this rank plays that corner too.
  Station* beside = nullptr;

  std::deque<Packet> queue;
  int64_t queued_cost = 0;
  bool is_closed = false;  // Whether all packets that will ever come here have come.
  bool is_finished = false;

  PacketList sent;
  PacketList received;
  std::vector<Packet> outgoing;
  std::vector<Packet> incoming;
};

bool HasRoom(const Station* station) {
  return station == nullptr || station->queued_cost <= RoundBytes(station->dimension);
}

void Enqueue(Station& station, Packet packet) {
  station.queued_cost += CostOf(packet);
  station.queue.push_back(std::move(packet));
}

class Router {
 public:
  Router(PeerChannel& channel, std::span<const Runs> audiences, const MulticastEnds& ends,
         BufferPool& pool, Timeout timeout)
      : channel_(channel), audiences_(audiences), ends_(ends), pool_(pool), timeout_(timeout) {
    const Hypercube cube(channel.size());
    const std::vector<int> corners = cube.CornersOf(channel.rank());
    std::array<Station*, 2> lower = {};
    // Two ranks may have two links in one dimension, which both list in this order.
    for (int dimension = 0; dimension < cube.dimensions(); ++dimension) {
      const bool is_highest = dimension == cube.dimensions() - 1;
      for (size_t i = 0; i < (is_highest ? 1 : corners.size()); ++i) {
        if (!is_highest && !cube.HasLink(corners[i], dimension)) continue;
        Station& station = stations_.emplace_back();
        station.corner = corners[i];
        station.dimension = dimension;
        if (cube.HasLink(corners[i], dimension))
          station.peer = cube.RankAt(corners[i] ^ 1 << dimension);
        if (is_highest) station.beside = lower[1];
        station.next = std::exchange(lower[i], &station);
      }
    }
  }

  MulticastOutcome Run() {
    while (!std::ranges::all_of(stations_, &Station::is_finished)) {
      Produce();
      // The lowest stations go first, as that makes room for the higher ones.
      for (Station& station : stations_) {
        if (!station.is_finished) Dispatch(station);
      }
      SwapLists();
      SwapPackets();
      for (Station& station : stations_) {
        if (!station.is_finished) EndRound(station);
      }
    }
    return {!has_stopped_, failure_};
  }

 private:
  template <typename Call>
  void StopIfThrown(const Call& call) {
    if (has_stopped_) return;
    try {
      call();
    } catch (...) {
      failure_ = std::current_exception();
      has_stopped_ = true;
    }
  }

  void Produce() {
    Station& first = stations_.back();
    if (first.is_closed || !first.queue.empty()) return;
    StopIfThrown([&] {
      for (Packet& packet : ends_.produce()) Enqueue(first, std::move(packet));
    });
    first.is_closed = first.queue.empty();
  }

  // Returns whether some receiver of `packet` can be reached from `corner` through the dimensions
  // below `dimension`.
  bool LeadsToReceiver(const Packet& packet, int corner, int dimension) const {
    const Runs& ranks = audiences_[packet.audience()];
    const int64_t first = RoundDown(corner, int64_t{1} << dimension);
    const int64_t found = ranks.Floor(first + (int64_t{1} << dimension) - 1);
    return found >= 0 && ranks[found] >= first;
  }

  void Dispatch(Station& station) {
    station.sent.count = 0;
    const bool may_pass =
        station.received.has_room != 0 && HasRoom(station.next) && HasRoom(station.beside);
    for (int64_t cost = 0;
         may_pass && cost < RoundBytes(station.dimension) && !station.queue.empty();) {
      const Packet packet = std::move(station.queue.front());
      station.queue.pop_front();
      station.queued_cost -= CostOf(packet);
      cost += CostOf(packet);
      if (has_stopped_) continue;
      if (LeadsToReceiver(packet, station.corner ^ 1 << station.dimension, station.dimension))
        SendAcross(station, packet);
      if (LeadsToReceiver(packet, station.corner, station.dimension)) PassDown(station, packet);
    }
    station.sent.has_room = HasRoom(station.next) ? 1 : 0;
    station.sent.is_last = station.is_closed && station.queue.empty() ? 1 : 0;
    station.sent.has_stopped = has_stopped_ ? 1 : 0;
  }

  static void SendAcross(Station& station, const Packet& packet) {
    if (station.beside != nullptr) return Enqueue(*station.beside, packet);
    station.sent.entries.at(station.sent.count++) = {packet.audience(), std::ssize(packet.bytes()),
                                                     packet.checksum()};
    station.outgoing.push_back(packet);
  }

  void PassDown(Station& station, const Packet& packet) {
    if (station.next != nullptr) return Enqueue(*station.next, packet);
    StopIfThrown([&] {
      if (!packet.IsIntact()) FailDamaged();
      ends_.consume(packet.bytes());
    });
  }

  [[noreturn]] static void FailDamaged() {
    Fail(ErrorKind::kIo,
         "bytes that another rank passed on do not match their checksum, so the network or a "
         "host's memory has damaged them. The checkpoint is not at fault. Try again, and have the "
         "hosts checked if it recurs.");
  }

  void SwapLists() {
    std::vector<Outgoing> sends;
    std::vector<Incoming> receives;
    for (Station& station : stations_) {
      if (station.is_finished || station.peer < 0) continue;
      sends.push_back({station.peer, std::as_bytes(std::span(&station.sent, 1))});
      receives.push_back({station.peer, std::as_writable_bytes(std::span(&station.received, 1))});
    }
    channel_.Exchange(sends, receives, timeout_);
  }

  void SwapPackets() {
    std::vector<Outgoing> sends;
    std::vector<Incoming> receives;
    for (Station& station : stations_) {
      if (station.is_finished || station.peer < 0) continue;
      for (const Packet& packet : station.outgoing) sends.push_back({station.peer, packet.bytes()});
      if (station.received.count > kMostPacketsInRound) FailDamaged();
      for (const auto& entry : std::span(station.received.entries).first(station.received.count)) {
        if (entry.audience >= audiences_.size() || entry.size_bytes <= 0) FailDamaged();
        Packet& packet = station.incoming.emplace_back(entry.audience, entry.size_bytes, pool_);
        packet.set_checksum(entry.checksum);
        receives.push_back({station.peer, packet.bytes()});
      }
    }
    if (!sends.empty() || !receives.empty()) channel_.Exchange(sends, receives, timeout_);
  }

  void EndRound(Station& station) {
    if (station.received.has_stopped != 0) has_stopped_ = true;
    for (const Packet& packet : station.incoming) PassDown(station, packet);
    station.incoming.clear();
    station.outgoing.clear();
    station.is_finished =
        station.sent.is_last != 0 && (station.peer < 0 || station.received.is_last != 0);
    for (Station* lower : {station.next, station.beside}) {
      if (lower != nullptr) lower->is_closed = station.is_finished;
    }
  }

  PeerChannel& channel_;
  std::span<const Runs> audiences_;
  const MulticastEnds& ends_;
  BufferPool& pool_;
  Timeout timeout_;
  std::list<Station> stations_;  // The stations, from the lowest dimension to the highest.
  bool has_stopped_ = false;
  std::exception_ptr failure_;
};

}  // namespace

Packet::Packet(uint32_t audience, int64_t size_bytes, BufferPool& pool) : audience_(audience) {
  if (size_bytes < kLeastPacketCost) {
    const auto words = std::make_shared<std::vector<uint64_t>>(CeilDiv(size_bytes, 8));
    bytes_ = std::as_writable_bytes(std::span(*words)).first(size_bytes);
    memory_ = words;
  } else {
    const auto lease =
        std::make_shared<BufferPool::Lease>(pool.Take(std::max(size_bytes, kPacketBytes)));
    bytes_ = MutableByteSpan(lease->data(), size_bytes);
    memory_ = lease;
  }
}

uint64_t Packet::ComputeChecksum() const { return Crc64(bytes_, audience_); }

std::vector<int> MulticastPeers(int rank, int size) {
  const Hypercube cube(size);
  std::set<int> peers;
  for (const int corner : cube.CornersOf(rank)) {
    for (int dimension = 0; dimension < cube.dimensions(); ++dimension) {
      if (cube.HasLink(corner, dimension)) peers.insert(cube.RankAt(corner ^ 1 << dimension));
    }
  }
  return {peers.begin(), peers.end()};
}

MulticastOutcome Multicast(PeerChannel& channel, std::span<const Runs> audiences,
                           const MulticastEnds& ends, BufferPool& pool, Timeout timeout) {
  return Router(channel, audiences, ends, pool, timeout).Run();
}

}  // namespace shardkeep
