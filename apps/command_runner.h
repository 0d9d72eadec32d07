// What every command runs inside: ranks, progress, signals, and the report of an error.
#pragma once

#include <string_view>

#include "apps/command.h"

namespace shardkeep {

struct CommonOptions {
  int threads = 0;
  // A rank may have to wait for hours while another converts. A rank that has died, or whose host
  // has vanished, is noticed without this.
  double timeout_seconds = 1e9;
};

// Returns the exit status.
int Run(const Command& command, const CommonOptions& options);

// Prints the message, and returns kExitError.
int ReportError(std::string_view message);

}  // namespace shardkeep
