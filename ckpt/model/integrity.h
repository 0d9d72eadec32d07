// The checks that another tool's format offers, such as the CRCs of a zip archive.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace shardkeep {

class Group;
struct ReadOptions;

// One independent part of a verification.
struct IntegrityCheck {
  std::string file;
  // Runs the check, and throws Error (kCorrupt) if it finds damage. It may run at the same time as
  // other checks.
  std::function<void(const ReadOptions&)> run;
  std::string name;        // The name of the tensor or object that the check is about, if any.
  int64_t size_bytes = 0;  // The approximate number of bytes that the check reads.
  // Whether the check compares tensors with each other, which means little once a checksum has
  // failed.
  bool is_comparison = false;
};

// What another tool's format offers to check, besides that its bytes can be read. A Source and all
// that are derived from it share one. It is safe from any thread.
class Integrity {
 public:
  virtual ~Integrity() = default;

  // Reads and checks the rest of each record that has been read in part. In these formats a
  // checksum covers a whole record, so a partial read cannot be checked by itself. Throws Error
  // (kCorrupt) if a checksum fails.
  virtual void FinishReads(const ReadOptions& options) const = 0;

  // Checks the records that the ranks have each read in part, so that FinishReads has nothing left
  // to read of them. The ranks combine their parts, and divide the rest among them. All ranks must
  // call this together.
  virtual void CheckReadsTogether(const ReadOptions& /*options*/, const Group& /*group*/) const {}

  // Returns the checks, which are the same on every rank. With `quick` they read no payload, and
  // otherwise they read all of it.
  virtual std::vector<IntegrityCheck> Checks(bool quick) const = 0;

  // Whether some record that this process has come across has a checksum, and whether some record
  // has none.
  struct Coverage {
    bool some_checked = false;
    bool some_unchecked = false;
  };
  virtual Coverage coverage() const = 0;
};

}  // namespace shardkeep
