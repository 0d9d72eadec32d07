// What the MPI communicators and channels of a process share.
#pragma once

#include <array>
#include <atomic>

#include <mpi.h>

#include "ckpt/base/fail.h"

namespace shardkeep::mpi {

// Whether any communicator or channel has timed out or lost a peer. Freeing a communicator or
// finalizing MPI could then wait for the rank that is missing, whereas exiting without either ends
// the job.
inline std::atomic<bool> lost_touch = false;

// Whether some transfer could be neither finished nor cancelled. Any call that lets MPI make
// progress could then resume that transfer, in memory that has been freed.
inline std::atomic<bool> stranded = false;

inline void Check(int code, const char* what) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text = {};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  Fail(ErrorKind::kIo, "MPI could not {}: {}.", what, text.data());
}

[[noreturn]] inline void FailLostTouch() {
  Fail(ErrorKind::kTimeout, "the ranks lost touch earlier. Restart the job.");
}

}  // namespace shardkeep::mpi
