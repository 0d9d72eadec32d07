#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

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

// Collective: the ranks share the reading, and all get the whole report. Reads from the disk, not
// the page cache. Damage is reported; other failures, such as a lack of permission, are thrown.
VerifyReport Verify(const Source& source, const Context& context = {},
                    const VerifyOptions& options = {});

// The same for the native checkpoint at `path`, or the newest finished step of a run. A damaged
// manifest is reported too.
VerifyReport Verify(const std::string& path, const Context& context = {},
                    const VerifyOptions& options = {});

// A complex value counts once for each of its two parts.
struct NonFinite {
  std::string tensor;
  int64_t nans = 0;
  int64_t infinities = 0;
  Dims first;  // The position of the first of them.
};

// Collective: the ranks share the reading, and all get the whole list, in the order of the names.
// An alias is reported under its target's name alone.
std::vector<NonFinite> FindNonFinite(const Source& source, const Context& context = {});

}  // namespace shardkeep
