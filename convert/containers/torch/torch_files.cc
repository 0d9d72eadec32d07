#include "convert/containers/torch/torch_files.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "ckpt/base/error.h"
#include "ckpt/io/file_cache.h"
#include "ckpt/io/network.h"

namespace shardkeep {
namespace {

void IgnoringErrors(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the caller meets it again.
  }
}

}  // namespace

void ForEachTorchFile(FileSet& files, int64_t count,
                      const std::function<std::string(int64_t)>& name_of,
                      const std::function<void(int64_t, std::optional<TorchFile>)>& use) {
  // The batches are small, since a parsed file can take megabytes.
  constexpr int64_t kBatch = 16;
  for (int64_t first = 0; first < count; first += kBatch) {
    const int64_t size = std::min(kBatch, count - first);
    std::vector<std::string> names(size);
    ForEachFile(size, [&](int64_t i) { IgnoringErrors([&] { names[i] = name_of(first + i); }); });
    files.LookUp(names);
    // The files are added in order, so that they have the same numbers on all ranks.
    std::vector<size_t> numbers;
    IgnoringErrors([&] {
      for (const std::string& name : names) numbers.push_back(files.Add(name));
    });
    std::vector<std::optional<TorchFile>> parsed(size);
    ForEachFile(std::ssize(numbers), [&](int64_t i) {
      const FileCache::Visit visit(1);
      IgnoringErrors([&] { parsed[i] = ReadTorchFile(files, numbers[i]); });
    });
    for (int64_t i = 0; i < size; ++i) use(first + i, std::move(parsed[i]));
  }
}

}  // namespace shardkeep
