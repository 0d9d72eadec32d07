#include "apps/output.h"

#include <algorithm>
#include <cstdio>
#include <utility>

#include "apps/progress_bar.h"
#include "ckpt/base/text.h"

namespace shardkeep {

void PrintLine(std::string_view line) {
  ClearProgressBar();
  std::puts(Printable(line).c_str());
}

Table::Table(std::vector<std::string> header, std::set<size_t> right_aligned)
    : rows_{std::move(header)}, right_aligned_(std::move(right_aligned)) {}

void Table::AddRow(std::vector<std::string> cells) {
  for (std::string& cell : cells) cell = Printable(cell);
  rows_.push_back(std::move(cells));
}

void Table::Print() const {
  constexpr size_t kWidest = 80;  // One very long name should not push all rows apart.
  if (rows_.size() == 1) return;
  std::vector<size_t> widths(rows_[0].size());
  for (const std::vector<std::string>& row : rows_) {
    for (size_t i = 0; i < row.size(); ++i)
      widths[i] = std::clamp(DisplayWidth(row[i]), widths[i], kWidest);
  }
  PrintLine();
  for (const std::vector<std::string>& row : rows_) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - std::min(widths[i], DisplayWidth(row[i])), ' ');
      line += right_aligned_.contains(i) ? padding + row[i] : row[i] + padding;
      line += "  ";
    }
    PrintLine(line.substr(0, line.find_last_not_of(' ') + 1));
  }
}

}  // namespace shardkeep
