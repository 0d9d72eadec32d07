// Does what the engine does by plain system calls, with no checksums and no copies, to show what
// the machine can do. It also has the benchmarks' helpers for the page cache, memory and processes.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ckpt/base/bytes.h"

namespace shardkeep::bench {

// WriteDirect allocates a new file, fills it with the first bytes of `pattern` again and again, and
// syncs it. ReadDirect reads a whole file. Both keep four requests of 4 MiB in flight, on huge
// pages, and throw if O_DIRECT is refused.
void WriteDirect(const std::string& path, int64_t size_bytes, ByteSpan pattern);
void ReadDirect(const std::string& path);

void EvictFromCache(const std::string& path);
void LoadIntoCache(const std::string& path);

// Removes `path`, and waits until the disk has finished with the removal.
void RemoveAndSettle(const std::string& path);

// Returns the bytes of memory that are resident now, and makes PeakMemory measure from here on.
int64_t ResetPeakMemory();
int64_t PeakMemory();

// Runs the program that `arguments` give to its end, and discards its standard output.
void RunQuietly(std::vector<std::string> arguments);

}  // namespace shardkeep::bench
