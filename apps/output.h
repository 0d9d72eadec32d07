// Results, on standard output.
#pragma once

#include <cstddef>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace shardkeep {

// Control characters are escaped, so text from a file is safe here.
void PrintLine(std::string_view line = "");

// Columns are padded to their widest cell; those in `right_aligned` on the left.
class Table {
 public:
  explicit Table(std::vector<std::string> header, std::set<size_t> right_aligned = {});

  void AddRow(std::vector<std::string> cells);

  // With an empty line before it. Prints nothing if there are no rows.
  void Print() const;

 private:
  std::vector<std::vector<std::string>> rows_;
  std::set<size_t> right_aligned_;
};

}  // namespace shardkeep
