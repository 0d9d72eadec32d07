// Temporary directories and small helpers for real files.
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

// Returns the path of the file or directory `name` in tests/data.
std::string DataPath(std::string_view name);

std::string Slurp(const std::string& path);
void Spill(const std::string& path, std::string_view bytes);
void FlipBit(const std::string& path, int64_t bit);

// Returns the sorted names in `directory`, or none if there is no such directory.
std::vector<std::string> NamesIn(const std::string& directory);
// Returns the paths of the shard files in `directory`.
std::vector<std::string> ShardsIn(const std::string& directory);

}  // namespace shardkeep::testing
