// What a verification is asked to do, and what it reports.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace shardkeep {

struct VerifyOptions {
  bool quick = false;  // Only the manifest, the sizes and the indexes.
};

// How much could be checked.
enum class VerifyDepth : uint8_t {
  kStructure,    // The format has no checksums: it is well formed, and its bytes can be read.
  kIndexes,      // Manifest, sizes and indexes.
  kChecksums,    // Every byte of every file, and every digest.
  kRecords,      // The structure, and the CRC-32 of every record of its zip archives.
  kSomeRecords,  // Likewise, but some records have none.
};

struct Damage {
  std::string file;
  std::string name;     // Of the tensor or object, if the damage is in one.
  std::string message;  // Complete in itself.
};

struct VerifyReport {
  VerifyDepth depth = VerifyDepth::kStructure;
  std::vector<Damage> damage;  // One entry per damaged file, or per tensor in it.

  bool ok() const { return damage.empty(); }
};

}  // namespace shardkeep
