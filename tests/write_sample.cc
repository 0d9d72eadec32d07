// Writes the sample checkpoint in the current format. Run it once for each new format version, into
// tests/data/format-v<N>, and never again for that version.
#include <cstdio>
#include <exception>

#include "tests/support/sample.h"

int main(int argc, char** argv) {
  try {
    if (argc == 2) {
      shardkeep::testing::WriteSample(argv[1]);
      return 0;
    }
    std::fputs("usage: write_sample DIRECTORY\n", stderr);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
  }
  return 2;
}
