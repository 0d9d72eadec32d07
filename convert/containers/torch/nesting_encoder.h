// Writes the JSON of a nesting as it is walked, for a caller that has the tree in another form.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "convert/containers/torch/nesting.h"

namespace shardkeep {

// Give it one node. A node is a call of Leaf, or else Open, a Key and a node for each child, and
// Close.
class NestingEncoder {
 public:
  void Leaf(bool is_array) { json_ += is_array ? '1' : '0'; }
  void Open(Nesting::Kind kind);
  void Key(std::string_view key);
  void Key(int64_t key);
  void Close(const ModuleVersions& versions);

  // Returns what EncodeNesting would.
  std::string Finish() &&;

 private:
  std::string json_ = R"({"root":)";
};

// Appends `text`, which must be UTF-8, to `json` as a string.
void AppendJsonString(std::string_view text, std::string& json);

}  // namespace shardkeep
