// What the machine can do, by plain system calls with no checksums and no copies.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ckpt/base/bytes.h"

namespace shardkeep::bench {

// Both keep four requests of 4 MiB in flight, on huge pages. They throw if O_DIRECT is refused.
// Allocates a new file, fills it with the first bytes of `pattern` again and again, and syncs it.
void WriteDirect(const std::string& path, int64_t size_bytes, ByteSpan pattern);
void ReadDirect(const std::string& path);

void EvictFromCache(const std::string& path);
void LoadIntoCache(const std::string& path);

// Also waits until the disk has finished with the removal.
void RemoveAndSettle(const std::string& path);

// Returns what is resident now, and starts a new peak from there.
int64_t ResetPeakMemory();
int64_t PeakMemory();

// Runs a program to its end, without its output.
void RunQuietly(std::vector<std::string> arguments);

}  // namespace shardkeep::bench
