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
  // Compare digests, not bytes. A side that stores none is read to compute them.
  bool quick = false;
  // Compare values, not bits, and across floating-point dtypes too.
  std::optional<Tolerance> tolerance;
  // If set, asked about small objects that differ; true lets them pass, with a note.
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
  std::string detail;  // For people.

  // For the values of a tensor: how many differ, and by how much at most. That is infinite where
  // only one side is NaN, and zero where only the bits differ, as between 0 and -0.
  int64_t count = 0;
  double max_difference = 0;
};

// "only_in_a", "values" and so on.
const char* DifferenceKindName(Difference::Kind kind);

// Something that was given, but could not be compared. It does not count as a difference.
struct NotCompared {
  std::string name;
  std::string reason;  // A clause.
};

struct DiffReport {
  std::vector<Difference> differences;  // Tensors by name, then objects by name.
  std::vector<NotCompared> not_compared;
  std::vector<std::string> notes;  // Sentences on how the comparison was made.
  int64_t tensors_compared = 0;
  int64_t objects_compared = 0;
  int64_t bytes_compared = 0;

  bool equal() const { return differences.empty(); }
};

// Compares two checkpoints of any formats and layouts, in bounded memory. Objects that the other
// side's format cannot hold do not count. Not collective.
DiffReport Diff(const Source& a, const Source& b, const Context& context = {},
                const DiffOptions& options = {});

}  // namespace shardkeep
