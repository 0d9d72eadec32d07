#include "apps/progress_bar.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <utility>

#include <fmt/core.h>

#include "ckpt/base/text.h"

namespace shardkeep {
namespace {

constexpr const char* kClearLine = "\r\x1b[K";

std::atomic<bool> bar_is_shown = false;

int64_t TerminalColumns() {
  winsize size = {};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

std::string FormatDuration(int64_t seconds) {
  if (seconds < 3600) return fmt::format("{}:{:02}", seconds / 60, seconds % 60);
  return fmt::format("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
}

ProgressBar::ProgressBar(std::string label, bool enabled)
    : label_(std::move(label)), enabled_(enabled && isatty(STDERR_FILENO) == 1) {}

void ProgressBar::Update(int64_t done_bytes, int64_t total_bytes) {
  if (!enabled_ || done_bytes <= 0 || total_bytes <= 0) return;
  const Clock::time_point now = Clock::now();
  if (now < next_draw_ && done_bytes < total_bytes) return;
  next_draw_ = now + std::chrono::milliseconds(100);

  const double share =
      std::min(1.0, static_cast<double>(done_bytes) / static_cast<double>(total_bytes));
  const double seconds = std::max(1e-3, std::chrono::duration<double>(now - start_).count());
  const std::string figures =
      fmt::format("{:3.0f}%  {} of {}  {}/s  {} left", 100 * share, FormatBytes(done_bytes),
                  FormatBytes(total_bytes),
                  FormatBytes(static_cast<int64_t>(static_cast<double>(done_bytes) / seconds)),
                  FormatDuration(static_cast<int64_t>(seconds / share - seconds)));
  const int64_t columns = TerminalColumns();
  const int64_t width = std::clamp<int64_t>(columns - 64, 0, 40);
  const std::string filled(static_cast<size_t>(share * static_cast<double>(width)), '#');
  const std::string line = fmt::format("{} [{:-<{}}] {}", label_, filled, width, figures);
  std::fputs((kClearLine + line.substr(0, columns - 1)).c_str(), stderr);
  bar_is_shown = true;
}

void ClearProgressBar() {
  if (bar_is_shown.exchange(false)) std::fputs(kClearLine, stderr);
}

}  // namespace shardkeep
