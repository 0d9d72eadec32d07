// Assertions about an Error's kind and message.
#pragma once

#include <ostream>
#include <string_view>

#include <gmock/gmock.h>

#include "ckpt/base/error.h"
#include "ckpt/model/box.h"

namespace shardkeep {

inline void PrintTo(const Box& box, std::ostream* out) { *out << FormatBox(box); }

namespace testing {

// Succeeds if the error is of `kind`, and its message holds all of `parts`.
inline ::testing::AssertionResult Says(const Error& error, ErrorKind kind,
                                       std::initializer_list<std::string_view> parts) {
  const std::string_view message = error.what();
  bool matches = error.kind() == kind;
  for (const std::string_view part : parts)
    matches = matches && message.find(part) != std::string_view::npos;
  return ::testing::AssertionResult(matches)
         << "kind " << static_cast<int>(error.kind()) << ": " << message;
}

// Returns a matcher for an Error of `kind` whose message holds `part`.
inline ::testing::Matcher<const Error&> IsError(ErrorKind kind, const char* part) {
  return ::testing::AllOf(::testing::Property(&Error::kind, kind),
                          ::testing::Property(&Error::what, ::testing::HasSubstr(part)));
}

}  // namespace testing
}  // namespace shardkeep
