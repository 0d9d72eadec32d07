#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <span>

#include "ckpt/model/source.h"
#include "convert/formats/hdf5/chunk_cache.h"
#include "convert/formats/hdf5/survey.h"

namespace shardkeep {

// Reads chunked datasets whose filters are known, in the byte order of the file. Safe from any
// thread. Throws Error (kCorrupt), naming the file and the dataset, at a damaged chunk.
//
// A pass in row-major order has a band of chunks open at once: all that share its rows. Decoded
// bands are kept in memory if they are small against the file's tensors, and otherwise on disk.
class ChunkReader {
 public:
  struct Wanted {
    const Hdf5Array* array = nullptr;
    Piece piece;
  };

  struct Limits {
    int64_t band_bytes = 0;  // The widest that goes to memory.
    int64_t memory_cache_bytes = 0;
    int64_t file_cache_bytes = 0;
    int64_t decoding_bytes = 0;
    int64_t memory_bytes = 0;  // In all.
  };

  static Limits LimitsFor(std::span<const Hdf5Array> arrays);

  explicit ChunkReader(const Limits& limits);

  void Read(const ReadableFile& file, std::span<const Wanted> reads, const ReadOptions& options);

  // Reads and decodes each stored chunk once.
  void Check(const ReadableFile& file, const Hdf5Array& array, const ReadOptions& options);

 private:
  bool ReadCell(const ReadableFile& file, const Wanted& wanted, int64_t cell, bool bypass_cache,
                bool wait);
  void Decode(const ReadableFile& file, const Hdf5Array& array, const Hdf5Chunk& chunk,
              bool bypass_cache, const std::function<void(ByteSpan)>& use);

  Limits limits_;
  ChunkCache in_memory_;
  ChunkCache on_disk_;
  std::atomic<int64_t> lent_bytes_ = 0;

  std::mutex mutex_;
  std::condition_variable room_;
  int64_t decoding_bytes_ = 0;
};

}  // namespace shardkeep
