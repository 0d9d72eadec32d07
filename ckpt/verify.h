// Checks a checkpoint for damaged bytes, and for NaNs and infinities.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep {

struct VerifyOptions {
  bool quick = false;  // Whether to check only the manifest, the files' sizes and the indexes.
};

// How much of a checkpoint a verification has checked.
enum class VerifyDepth : uint8_t {
  // The format has no checksums, but the files are well formed and their bytes can be read.
  kStructure,
  kIndexes,      // The manifest, the files' sizes and the indexes were checked.
  kChecksums,    // Every byte of every file and every digest were checked.
  kRecords,      // The structure and the CRC-32 of every record of the zip archives were checked.
  kSomeRecords,  // The structure and the records' CRC-32s were checked, but some records have none.
};

struct Damage {
  std::string file;
  std::string name;     // The name of the tensor or object, if the damage is in one.
  std::string message;  // A complete description, which names the file.
};

struct VerifyReport {
  VerifyDepth depth = VerifyDepth::kStructure;
  std::vector<Damage> damage;  // One entry for each damaged file, or for each damaged tensor in it.

  bool ok() const { return damage.empty(); }
};

// Checks the files of `source`, reading from the disk and not from the page cache. Damage is
// returned in the report. Other failures, such as a lack of permission, are thrown. All ranks must
// call this together. They share the reading, and each gets the whole report.
VerifyReport Verify(const Source& source, const Context& context = {},
                    const VerifyOptions& options = {});

// Verifies the native checkpoint at `path`, or the newest finished step if `path` is a run. A
// damaged manifest is returned in the report too. All ranks must call this together.
VerifyReport Verify(const std::string& path, const Context& context = {},
                    const VerifyOptions& options = {});

// The NaNs and infinities of one tensor. A complex value counts once for each of its two parts.
struct NonFinite {
  std::string tensor;
  int64_t nans = 0;
  int64_t infinities = 0;
  Dims first;  // The position of the first NaN or infinity.
};

// Returns the tensors of `source` that hold NaNs or infinities, sorted by name. An alias is
// reported only under its target's name. All ranks must call this together. They share the reading,
// and each gets the whole list.
std::vector<NonFinite> FindNonFinite(const Source& source, const Context& context = {});

}  // namespace shardkeep
