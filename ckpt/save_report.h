#pragma once

#include <cstdint>

namespace shardkeep {

// What a save has written and what it has cost. The sizes are the whole job's, and the same on all
// ranks. The times are this rank's.
struct SaveReport {
  // The size of the stored tensors and objects. Replicas and aliases count once.
  int64_t bytes = 0;
  // The size of the files that the save committed, with their headers and the manifest.
  int64_t bytes_written = 0;
  // The time from the call until the checkpoint was on disk and a run's old steps were removed.
  double seconds = 0;
  // The part of `seconds` in which the caller could not go on. That is all of a blocking save. Of
  // an asynchronous one it is the call, with its wait for the previous save, and later waits for a
  // background copy. A wait for the end of the save does not count.
  double stall_seconds = 0;
};

}  // namespace shardkeep
