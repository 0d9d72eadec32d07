// This file has libFuzzer's entry points. scripts/fuzz runs the program as `shardkeep_fuzz
// --target=NAME ...`.
#include <cstdint>
#include <cstdlib>
#include <span>

#include <fmt/core.h>

#include "tests/fuzz/targets.h"

namespace {

shardkeep::fuzz::Target chosen = nullptr;

}  // namespace

// NOLINTNEXTLINE(readability-non-const-parameter): the signature is libFuzzer's.
extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  for (const auto& [name, target] : shardkeep::fuzz::Targets()) {
    for (const char* argument : std::span(*argv, *argc)) {
      if (argument == fmt::format("--target={}", name)) chosen = target;
    }
  }
  if (chosen != nullptr) return 0;
  fmt::print(stderr, "Give --target= with one of these:\n");
  for (const auto& [name, target] : shardkeep::fuzz::Targets()) fmt::print("{}\n", name);
  std::exit(2);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  shardkeep::fuzz::Accepts(chosen, {reinterpret_cast<const char*>(data), size});
  return 0;
}
