#pragma once

#include <utility>

#include <fmt/core.h>

#include "ckpt/base/error.h"

namespace shardkeep {

// Throws an Error with a formatted message.
template <typename... Args>
[[noreturn]] void Fail(ErrorKind kind, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(kind, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace shardkeep
