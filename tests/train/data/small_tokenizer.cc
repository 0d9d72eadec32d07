#include "tests/train/data/small_tokenizer.h"

#include <utility>
#include <vector>

#include <fmt/core.h>

namespace shardkeep::train {

std::string SmallTokenizer(std::string_view members, std::string_view model_members) {
  std::string vocabulary;
  for (int byte = 0, invisible = 0; byte < 256; ++byte) {
    const bool is_visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    vocabulary += fmt::format(R"("\u{:04x}": {},)", is_visible ? byte : 256 + invisible++, byte);
  }
  // These pairs merge across every kind of boundary, so that a word cut in the wrong place changes
  // the ids.
  const std::vector<std::pair<std::string, std::string>> pairs = {
      {"a", "a"}, {"aa", "aa"}, {"Ġ", "a"}, {"Ġ", "Ġ"}, {"Ċ", "Ċ"}, {"Ġ", "Ċ"}, {"1", "1"},
      {"'", "l"}, {"l", "l"},   {"!", "Ċ"}, {"a", "1"}, {"l", "a"}, {"!", "!"}, {"Ġ", "!"}};
  std::string merges;
  for (int id = 256; const auto& [left, right] : pairs) {
    vocabulary += fmt::format(R"("{}{}": {},)", left, right, id++);
    merges += fmt::format(R"(["{}", "{}"],)", left, right);
  }
  vocabulary.pop_back();
  merges.pop_back();
  return fmt::format(
      R"({{"pre_tokenizer": {{"type": "ByteLevel", "add_prefix_space": false}},
           "model": {{"type": "BPE", "vocab": {{{}}}, "merges": [{}] {} {}}} {} {}}})",
      vocabulary, merges, model_members.empty() ? "" : ",", model_members,
      members.empty() ? "" : ",", members);
}

}  // namespace shardkeep::train
