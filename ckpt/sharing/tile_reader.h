// Reads the tiles that a rank serves to others, ahead of their being sent.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "ckpt/dist/multicast.h"
#include "ckpt/sharing/parcels.h"
#include "ckpt/sharing/share_plan.h"

namespace shardkeep {

// Turns tiles into sealed packets, on threads of its own. Each thread reads a few MiB at a time,
// and then waits until those have been taken. The constructor's arguments are borrowed.
class TileReader {
 public:
  // A function that is offered each parcel, on any thread. If it adds to `reads` all that is to
  // become of the parcel, it returns true, and the parcel goes into no packet.
  using Shortcut =
      std::function<bool(const Parcel&, uint32_t audience, std::vector<TensorRead>& reads)>;

  TileReader(const Source& source, std::span<const SharedTile> tiles, Shortcut shortcut,
             int threads, BufferPool& pool);
  TileReader(const TileReader&) = delete;
  TileReader& operator=(const TileReader&) = delete;
  ~TileReader();  // The destructor waits for the reads that are under way, and starts no more.

  // Waits for more packets. Returns none once all tiles have been read, and throws what a read has
  // thrown.
  std::vector<Packet> Next();

 private:
  void ReadAll(int threads);
  std::vector<Packet> ReadBatch(std::span<const SharedTile> tiles) const;

  const Source& source_;
  std::span<const SharedTile> tiles_;
  Shortcut shortcut_;
  BufferPool& pool_;

  std::mutex mutex_;  // The mutex guards the next four members.
  std::deque<std::vector<Packet>> ready_;
  bool is_done_ = false;
  bool is_abandoned_ = false;
  std::exception_ptr failure_;
  std::condition_variable changed_;
  std::thread thread_;
};

}  // namespace shardkeep
