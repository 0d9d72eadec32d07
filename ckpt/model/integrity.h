#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace shardkeep {

struct ReadOptions;

// One independent part of a verification.
struct IntegrityCheck {
  std::string file;
  // Throws Error (kCorrupt) at damage. Safe beside other checks.
  std::function<void(const ReadOptions&)> run;
  std::string name;        // Of the tensor or object that it is about, if any.
  int64_t size_bytes = 0;  // That it reads, roughly.
  // It compares tensors with each other, which means little once a checksum has failed.
  bool is_comparison = false;
};

// What another tool's format offers to check, besides that its bytes can be read. A Source and
// all that are derived from it share one. Safe from any thread.
class Integrity {
 public:
  virtual ~Integrity() = default;

  // A checksum there covers a whole record, so a read of a part cannot be checked by itself. This
  // reads the rest of each record that has been read in part. Throws Error (kCorrupt).
  virtual void FinishReads(const ReadOptions& options) const = 0;

  // The same list on every rank. Quick checks read no payload; the others read all of it.
  virtual std::vector<IntegrityCheck> Checks(bool quick) const = 0;

  // Whether any record that this process has come across has a checksum, and any has none.
  struct Coverage {
    bool some_checked = false;
    bool some_unchecked = false;
  };
  virtual Coverage coverage() const = 0;
};

}  // namespace shardkeep
