#include "tests/support/files.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>

namespace shardkeep::testing {

TempDir::TempDir() : path_(std::filesystem::temp_directory_path() / "shardkeep-test-XXXXXX") {
  if (mkdtemp(path_.data()) == nullptr) throw std::runtime_error("cannot create " + path_);
}

TempDir::~TempDir() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::string DataPath(std::string_view name) { return SHARDKEEP_TEST_DATA "/" + std::string(name); }

std::string Slurp(const std::string& path) {
  std::ifstream in(path, std::ios::binary);
  in.exceptions(std::ios::failbit);
  return {std::istreambuf_iterator<char>(in), {}};
}

void Spill(const std::string& path, std::string_view bytes) {
  std::ofstream out(path, std::ios::binary);
  out.exceptions(std::ios::failbit | std::ios::badbit);
  out << bytes << std::flush;
}

void FlipBit(const std::string& path, int64_t bit) {
  std::fstream file(path, std::ios::binary | std::ios::in | std::ios::out);
  file.exceptions(std::ios::failbit | std::ios::badbit);
  const int byte = file.seekg(bit / 8).get();
  file.seekp(bit / 8).put(static_cast<char>(byte ^ (1 << bit % 8))).flush();
}

std::vector<std::string> NamesIn(const std::string& directory) {
  std::vector<std::string> names;
  std::error_code absent;
  for (const auto& entry : std::filesystem::directory_iterator(directory, absent)) {
    names.push_back(entry.path().filename());
  }
  std::ranges::sort(names);
  return names;
}

std::vector<std::string> ShardsIn(const std::string& directory) {
  std::vector<std::string> paths;
  for (const std::string& name : NamesIn(directory)) {
    if (name.starts_with("shard-")) paths.push_back(std::filesystem::path(directory) / name);
  }
  return paths;
}

}  // namespace shardkeep::testing
