// Reads pieces of tensors from files, as ckpt/plan/read_plan.h plans it.
#pragma once

#include <span>
#include <utility>

#include "ckpt/io/file_cache.h"
#include "ckpt/io/mapping_choice.h"
#include "ckpt/memory/buffer_pool.h"
#include "ckpt/model/source.h"
#include "ckpt/plan/read_plan.h"

namespace shardkeep {

// Carries out transfers for any format that stores row-major pieces in files. Cached bytes come
// from the page cache, and others by direct I/O. Every block that is touched is checked, if its
// extent has checksums. It is safe from any thread.
class TransferReader {
 public:
  // A function that is called, on any thread, with each range of an extent that is read and with
  // its offset in the file. It is not called for reads with ReadOptions::is_spot_check.
  using Observer = std::function<void(const Extent&, int64_t offset, ByteSpan data)>;

  explicit TransferReader(FileCache::Opener open, Observer observe = {})
      : files_(std::move(open)), observe_(std::move(observe)) {}

  // Carries out `transfers`. Throws Error (kCorrupt), naming the file and the tensor, if a checksum
  // does not match, and kReplaced if a file has been written since it was opened. Bytes that match
  // their checksums are accepted even then.
  void Run(std::span<const Transfer> transfers, const ReadOptions& options);

  FileCache& files() { return files_; }

 private:
  FileCache files_;
  Observer observe_;
  BufferPool buffers_;
  MappingChoice mapping_;
};

}  // namespace shardkeep
