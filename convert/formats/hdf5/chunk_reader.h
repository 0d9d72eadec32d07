// Reads the chunked datasets of an HDF5 file without libhdf5.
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

// Reads chunked datasets whose filters are known, and leaves the elements in the file's byte order.
// It is safe to use from any thread. Throws Error (kCorrupt), naming the file and the dataset, at a
// damaged chunk.
//
// A pass in row-major order needs a whole band of chunks at once, which is all the chunks that
// share the current rows. Decoded bands are kept in memory if they are small compared with the
// file's tensors, and otherwise on disk.
class ChunkReader {
 public:
  struct Wanted {
    const Hdf5Array* array = nullptr;
    Piece piece;
  };

  struct Limits {
    int64_t band_bytes = 0;  // The size of the largest band that is cached in memory.
    int64_t memory_cache_bytes = 0;
    int64_t file_cache_bytes = 0;
    int64_t decoding_bytes = 0;
    int64_t memory_bytes = 0;  // The memory that the reader needs in total.
  };

  // Returns limits with which one pass over `arrays` decodes each chunk once.
  static Limits LimitsFor(std::span<const Hdf5Array> arrays);

  explicit ChunkReader(const Limits& limits);

  void Read(const ReadableFile& file, std::span<const Wanted> reads, const ReadOptions& options);

  // Reads and decodes each stored chunk of `array` once, in order to find damage.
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
