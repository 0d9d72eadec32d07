// Tiny checkpoints in which every byte is one letter, the mark, so that a mixture of two shows.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ckpt/model/source.h"
#include "convert/formats/format.h"
#include "tests/support/crash_check.h"

namespace shardkeep::testing {

// Each rank writes a shard.
Operation SaveMarked(char mark, const std::string& path, bool overwrite);

// A Hugging Face directory has a configuration, a tokenizer and, if `sharded`, two files of weights
// and an index.
Operation ExportMarked(char mark, const std::string& path, Format format, bool overwrite,
                       bool sharded = true);

// Resumes the step `from` of a run, or else its newest. Then saves `mark` as each of `steps`, and
// keeps only the last.
Operation GoOnMarked(char mark, const std::string& run, std::optional<int64_t> from,
                     const std::vector<int64_t>& steps);

Operation KeepLast(int64_t count, const std::string& run);

// Collective. These throw std::runtime_error for a mixture.
char LoadMark(const Source& source, const Context& context);
// Throws Error (kCorrupt) too if there is damage.
char VerifiedMark(const Source& source, const Context& context);

// The mark of the checkpoint at `path`, in any format, which must verify. "nothing" if the path is
// free or holds an unfinished save.
std::string MarkAt(FileSystem& fs, const std::string& path);

// The marks of a run's complete steps, from the oldest on. Throws std::runtime_error if a step is
// damaged, or the run opens as another than the last.
std::string MarksOfRun(FileSystem& fs, const std::string& run);

// Runs `operation`, which must succeed, and returns what it leaves.
MemoryDisk After(const MemoryDisk& disk, const Operation& operation, int ranks = 1);

// What is left if rank 0 is killed at the call after the first `call` on a path that ends in `end`.
MemoryDisk KilledAfter(const MemoryDisk& disk, const Operation& operation, std::string_view call,
                       std::string_view end, int ranks = 1);

// The disk once the system has written everything back.
MemoryDisk Settled(const MemoryDisk& disk);

}  // namespace shardkeep::testing
