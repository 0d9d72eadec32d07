// The in-memory file system and the helpers that the fuzz targets run with.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "ckpt/context.h"
#include "convert/convert.h"
#include "tests/support/faulty_file_system.h"

namespace shardkeep::fuzz {

// Runs `action`, and returns false if it throws Error.
bool Try(const std::function<void()>& action);

// Throws an exception other than Error unless `holds` is true, so that the fuzzer reports the
// input.
void Require(bool holds, std::string_view what);

// Holds files in memory, and a Context that reads them with one thread.
class Sandbox {
 public:
  explicit Sandbox(testing::MemoryDisk disk = {});

  const Context& context() const { return context_; }
  testing::MemoryDisk Snapshot() const { return disk_.Snapshot(); }

  void Put(const std::string& path, std::string_view bytes);

  // Opens the checkpoint at `path` and does with it what the commands do, as far as its size
  // allows. Throws Error if any of that is refused.
  void Use(const std::string& path);

  // Converts `source` with `options`, and requires that whatever the conversion writes passes
  // verification.
  void ConvertAndVerify(const SourcePtr& source, ConvertOptions options);

 private:
  testing::SharedDisk disk_;
  testing::FaultyFileSystem fs_;
  Context context_;
};

}  // namespace shardkeep::fuzz
