#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace shardkeep::testing {

// A new directory that is removed with all that it holds.
class TempDir {
 public:
  TempDir();
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;
  ~TempDir();

  const std::string& path() const { return path_; }
  std::string operator/(std::string_view name) const { return path_ + "/" + std::string(name); }

 private:
  std::string path_;
};

// Of a file or directory in tests/data.
std::string DataPath(std::string_view name);

std::string Slurp(const std::string& path);
void Spill(const std::string& path, std::string_view bytes);
void FlipBit(const std::string& path, int64_t bit);

// Sorted; none if there is no such directory.
std::vector<std::string> NamesIn(const std::string& directory);
std::vector<std::string> ShardsIn(const std::string& directory);  // As paths.

}  // namespace shardkeep::testing
