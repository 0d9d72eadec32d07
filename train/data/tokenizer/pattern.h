#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

namespace shardkeep::train {

// A regular expression of a tokenizer.json, which is written for Oniguruma, run by PCRE2.
class Pattern {
 public:
  struct Match {
    size_t begin = 0;  // The size of the text if nothing is found.
    size_t end = 0;
    bool found = false;  // If not, a match may still begin at `begin` once more text has come.
  };

  // Throws Error (kUnsupported), naming `origin`, unless both libraries are sure to agree on the
  // pattern, it never looks back, and it matches no empty text.
  Pattern(std::string_view source, const std::string& origin);
  ~Pattern();

  // The first match from offset `from` on. `text` is valid UTF-8. For one thread at a time.
  Match Find(std::string_view text, size_t from, bool more_may_follow);

 private:
  struct Compiled;
  std::unique_ptr<Compiled> compiled_;
};

}  // namespace shardkeep::train
