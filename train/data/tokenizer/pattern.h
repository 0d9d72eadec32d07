// Runs the regular expressions by which a tokenizer splits text.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

namespace shardkeep::train {

// A regular expression from a tokenizer.json. It is written for Oniguruma, and is translated and
// run by PCRE2.
class Pattern {
 public:
  struct Match {
    // The match's first offset, or the size of the text if not even a partial match is found.
    size_t begin = 0;
    size_t end = 0;
    // If this is false, a match may still begin at `begin` once more text has come.
    bool found = false;
  };

  // Compiles the pattern `source`. Throws Error (kUnsupported), naming `origin`, unless both
  // libraries are sure to agree on the pattern, it never looks back, and it matches no empty text.
  Pattern(std::string_view source, const std::string& origin);
  ~Pattern();

  // Returns the first match in `text`, which is valid UTF-8, from offset `from` on. If
  // `more_may_follow`, a match that more text could change does not count as found. Throws Error
  // (kUnsupported) if PCRE2 fails, as it does at its match limit. One thread at a time may call
  // this.
  Match Find(std::string_view text, size_t from, bool more_may_follow);

 private:
  struct Compiled;
  std::unique_ptr<Compiled> compiled_;
};

}  // namespace shardkeep::train
