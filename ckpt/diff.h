// Compares the tensors and objects of two checkpoints.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// Values are close if |a - b| <= absolute + relative * |b|. NaN is close to NaN.
struct Tolerance {
  double absolute = 0;
  double relative = 0;
};

struct DiffOptions {
  // Whether to compare digests in place of bytes. A checkpoint that stores no digests is read to
  // compute them.
  bool quick = false;
  // If this is set, values are compared in place of bits, even between different floating-point
  // dtypes. It cannot be combined with `quick`.
  std::optional<Tolerance> tolerance;
  // If this is set, it is called for each object of up to 1 MiB that differs. If it returns true,
  // the difference becomes a note.
  std::function<bool(const std::string& name, const Value& a, const Value& b)> objects_equivalent;
};

struct Difference {
  enum class Kind : uint8_t {
    kOnlyInA,
    kOnlyInB,
    kDType,
    kShape,
    kValues,
    kDigest,
    kAttributes,
    kUnreadable
  };

  std::string name;
  bool is_object = false;
  Kind kind = Kind::kValues;
  std::string detail;  // A description of the difference, for people.

  // The number of a tensor's values that differ, and their largest difference. The latter is
  // infinite where only one side is NaN, and zero where only the bits differ, as between 0 and -0.
  int64_t count = 0;
  double max_difference = 0;
};

// Returns the name of `kind`, such as "only_in_a" or "values".
const char* DifferenceKindName(Difference::Kind kind);

// Something that was given, but could not be compared. It does not count as a difference.
struct NotCompared {
  std::string name;
  std::string reason;  // A clause such as "the npz format cannot hold it".
};

struct DiffReport {
  // The tensors that differ, sorted by name, and then the objects.
  std::vector<Difference> differences;
  std::vector<NotCompared> not_compared;
  std::vector<std::string> notes;  // Sentences on how the comparison was made.
  int64_t tensors_compared = 0;
  int64_t objects_compared = 0;
  int64_t bytes_compared = 0;

  bool equal() const { return differences.empty(); }
};

// Compares the checkpoints `a` and `b`, which may have any formats and layouts, in bounded memory.
// An object that the other side's format cannot hold is not a difference. This call is not
// collective.
DiffReport Diff(const Source& a, const Source& b, const Context& context = {},
                const DiffOptions& options = {});

}  // namespace shardkeep
