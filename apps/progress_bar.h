// Shows the progress of a command on the terminal.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace shardkeep {

// Shows bytes, rate and time left on one line of standard error, if that is a terminal.
class ProgressBar {
 public:
  ProgressBar(std::string label, bool enabled);

  // Redraws the bar, at most ten times a second until the work is done.
  void Update(int64_t done_bytes, int64_t total_bytes);

 private:
  using Clock = std::chrono::steady_clock;

  std::string label_;
  bool enabled_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point next_draw_ = start_;
};

// Returns a duration such as "3:07" or "1:03:07".
std::string FormatDuration(int64_t seconds);

// Erases the progress bar, if one is shown. Call this before printing anything else.
void ClearProgressBar();

}  // namespace shardkeep
