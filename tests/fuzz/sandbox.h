#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "ckpt/context.h"
#include "convert/convert.h"
#include "tests/support/faulty_file_system.h"

namespace shardkeep::fuzz {

// False if `action` throws Error.
bool Try(const std::function<void()>& action);

// Throws what is no Error, and so makes a finding.
void Require(bool holds, std::string_view what);

// Files in memory, and one thread to read them.
class Sandbox {
 public:
  explicit Sandbox(testing::MemoryDisk disk = {});

  const Context& context() const { return context_; }
  testing::MemoryDisk Snapshot() const { return disk_.Snapshot(); }

  void Put(const std::string& path, std::string_view bytes);

  // Opens a checkpoint and does with it what the commands do, as far as its size allows. Throws
  // Error if any of that is refused.
  void Use(const std::string& path);

  // Whatever a conversion writes must be sound.
  void ConvertAndVerify(const SourcePtr& source, ConvertOptions options);

 private:
  testing::SharedDisk disk_;
  testing::FaultyFileSystem fs_;
  Context context_;
};

}  // namespace shardkeep::fuzz
