// Orders the reading of a source of many files by those files, so that each is opened once and read
// with few calls.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "ckpt/model/source.h"
#include "ckpt/stream/tile_batches.h"

namespace shardkeep {

// Returns the stored pieces of `tensor`, or of its target if it is an alias.
std::vector<PiecePlace> StoredPlaces(const Source& source, size_t tensor);

// Each job is divided into bands: ranges of its row-major elements that share no stored piece. With
// rows or flat ranges in the files, a band is one piece. With columns, it has a piece in each of
// several files, and those files form a group. The bands are sorted by their groups, and divided
// into rounds that fit the memory. Within a round each group is one thread's work.
//
// A band that needs more files than can stay open, or whose files are unknown, is wide. All wide
// bands of a round are read in one call, so each of their files is opened once for each round.
class FileOrder {
 public:
  struct Options {
    size_t file_count = 0;
    // Returns the stored pieces of the tensor of a job, or none if they are unknown.
    std::function<std::vector<PiecePlace>(size_t job)> places_of;
    // If this is set, it returns how many reads the consumer makes of that piece of a job.
    std::function<int64_t(size_t job, const Box& piece)> reads_of;
    StreamOrder order = StreamOrder::kAny;
    int64_t window_bytes = 0;  // The memory for the plan, and for the tiles of a round.
    int64_t reader_bytes = 0;  // The memory for the buffers of the threads that read.
    int64_t tile_bytes = 0;    // The size of the largest batch that is not wide.
    // The memory that the consumer needs for each place where what it has got meets what it has
    // not.
    int64_t bytes_per_seam = 0;
  };

  // Tiles that one call should read.
  using Batch = std::vector<Tile>;

  struct Round {
    std::vector<Batch> narrow;
    Batch wide;
  };

  // Returns the order for `jobs`, which are borrowed. Returns nothing if reading them as they come
  // is as good, because the files can all stay open and the pieces are large.
  static std::optional<FileOrder> Plan(std::span<const TileJob> jobs, const Options& options);

  // Returns the next round, or nothing after the last.
  std::optional<Round> Next();

  // Calls `read` for each batch of `round`, on several threads, with the options to read it with.
  // The batches are numbered in order, and the wide one is the last.
  void Read(const Round& round,
            const std::function<void(size_t number, const Batch&, const ReadOptions&)>& read) const;

 private:
  struct Band {
    Range elements;
    uint32_t job = 0;
    uint32_t group = 0;
    uint32_t turn = 0;   // The bands are read in ascending order of this.
    uint32_t reads = 0;  // The number of parts in which it is read.
  };

  FileOrder(std::span<const TileJob> jobs, const Options& options);

  // Finds the bands and their groups. Returns the number of stored pieces.
  int64_t FindBands(const Options& options);
  void AddBands(uint32_t job, const std::vector<PiecePlace>& places, std::vector<uint32_t>& groups);
  void SortBands(const Options& options);
  int64_t CostOf(const Band& band) const;
  // Returns the most places at which a band that has been read lies beside one that has not.
  int64_t MostSeams(int64_t round_bytes) const;
  Round MakeRound(std::vector<Band> bands) const;

  std::span<const TileJob> jobs_;
  int64_t round_bytes_;
  int64_t tile_bytes_;
  int open_files_;
  int widest_group_ = 1;
  int64_t most_reads_of_piece_ = 1;
  ReadOptions read_options_;
  std::vector<Band> bands_;
  size_t next_ = 0;
};

}  // namespace shardkeep
