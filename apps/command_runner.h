// Runs a command: joins its ranks, shows its progress, handles signals, and reports its errors.
#pragma once

#include <string_view>

#include "apps/command.h"

namespace shardkeep {

// The options that every command takes.
struct CommonOptions {
  int threads = 0;
  // The longest wait for other ranks. By default there is no practical limit, since a rank may have
  // to wait for hours while another converts. A rank that has died, or whose host has vanished, is
  // noticed without a timeout.
  double timeout_seconds = 1e9;
};

// Runs `command`, and returns the exit status of the process. It throws if the ranks cannot join.
// After an interrupt, or a failure that other ranks may not share, it ends the process instead of
// returning.
int Run(const Command& command, const CommonOptions& options);

// Prints `message` as an error on standard error, and returns kExitError.
int ReportError(std::string_view message);

}  // namespace shardkeep
