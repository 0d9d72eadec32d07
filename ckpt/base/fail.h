// Throws an Error with a formatted message, and builds its remedies.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include "ckpt/base/error.h"

namespace shardkeep {

// Throws an Error with a formatted message.
template <typename... Args>
[[noreturn]] void Fail(ErrorKind kind, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(kind, fmt::format(format, std::forward<Args>(args)...));
}

// Throws an Error with ways to get past it. The message itself names no flag or keyword:
//
//   Fail(ErrorKind::kAlreadyExists, {{"To replace it", {Set(Option::kOverwrite)}}},
//        "{}: this exists already.", path);
template <typename... Args>
[[noreturn]] void Fail(ErrorKind kind, std::vector<Remedy> remedies,
                       fmt::format_string<Args...> format, Args&&... args) {
  throw Error(kind, fmt::format(format, std::forward<Args>(args)...), std::move(remedies));
}

// Throws an Error with the kind and the remedies of `cause`, and a new message. To quote the old
// message, pass `cause.message()`, since `cause.what()` has the remedies already worded.
template <typename... Args>
[[noreturn]] void FailBecause(const Error& cause, fmt::format_string<Args...> format,
                              Args&&... args) {
  throw Error(cause.kind(), fmt::format(format, std::forward<Args>(args)...), cause.remedies());
}

// Returns the advice to give `option`, with these values if they are known.
inline OptionChange Set(Option option, std::vector<std::string> values = {}) {
  return {option, true, std::move(values)};
}

// Returns the advice to leave `option` out, or to turn it off.
inline OptionChange Unset(Option option) { return {option, false, {}}; }

}  // namespace shardkeep
