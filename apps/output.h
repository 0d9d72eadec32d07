// Prints the results of commands as text, on standard output.
#pragma once

#include <cstddef>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace shardkeep {

// Prints `line` and a newline. Control characters are escaped, so it is safe to pass text from a
// file.
void PrintLine(std::string_view line = "");

// A table whose columns are padded to their widest cells. The columns whose indexes are in
// `right_aligned` are padded on the left.
class Table {
 public:
  explicit Table(std::vector<std::string> header, std::set<size_t> right_aligned = {});

  void AddRow(std::vector<std::string> cells);

  // Prints an empty line and then the table. Prints nothing if there are no rows.
  void Print() const;

 private:
  std::vector<std::vector<std::string>> rows_;
  std::set<size_t> right_aligned_;
};

}  // namespace shardkeep
