// Writes and reads TensorBoard's event files. Such a file is a series of records with checksums,
// each of which holds an Event message.
#pragma once

#include <cstdint>
#include <istream>
#include <span>
#include <string>
#include <string_view>

namespace shardkeep::train {

struct NamedScalar {
  std::string_view tag;
  double value = 0;  // The value, which is stored as a float.
};

// The next three functions return whole records, which carry the present time.

// Returns the record that a file begins with.
std::string VersionRecord();

// Returns the record that tells a reader to forget what it has read of `step` and of later steps.
std::string RestartRecord(int64_t step);

std::string ScalarsRecord(int64_t step, std::span<const NamedScalar> scalars);

struct RecordsPrefix {
  int64_t size_bytes = 0;
  int64_t last_step = 0;  // The step of the last record, or 0 if none belongs to a step.
};

// Reads from `file` records that VersionRecord, RestartRecord and ScalarsRecord have made. Returns
// the extent of those before the first record that is cut off, is damaged, or belongs to a later
// step than `step`.
RecordsPrefix RecordsUpTo(int64_t step, std::istream& file);

}  // namespace shardkeep::train
