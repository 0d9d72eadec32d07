// Parses many files that torch.save wrote, several at a time, so that their round trips overlap.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "convert/containers/torch/torch_file.h"

namespace shardkeep {

// Adds the files `name_of(0)` to `name_of(count - 1)` to `files`, and calls `use` for each, in
// order and on the caller's thread. Any thread may call `name_of`. If a file cannot be added or
// parsed, `use` gets nothing, and should read the file itself in order to report the cause.
void ForEachTorchFile(FileSet& files, int64_t count,
                      const std::function<std::string(int64_t)>& name_of,
                      const std::function<void(int64_t, std::optional<TorchFile>)>& use);

}  // namespace shardkeep
