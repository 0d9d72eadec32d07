#include "convert/containers/torch/nesting_encoder.h"

#include <array>
#include <utility>

#include "convert/containers/json_file.h"

namespace shardkeep {

// In the JSON, a leaf is 0, or 1 for a NumPy array. A container is an array of its kind's letter
// and then each key followed by its child. Modules' versions are stored under the key null.
void NestingEncoder::Open(Nesting::Kind kind) {
  json_ += kind == Nesting::Kind::kDict   ? R"(["d")"
           : kind == Nesting::Kind::kList ? R"(["l")"
                                          : R"(["t")";
}

void NestingEncoder::Key(std::string_view key) {
  json_ += ',';
  AppendJsonString(key, json_);
  json_ += ',';
}

void NestingEncoder::Key(int64_t key) {
  json_ += ',';
  json_ += std::to_string(key);
  json_ += ',';
}

void NestingEncoder::Close(const ModuleVersions& versions) {
  if (!versions.empty()) {
    json_ += ",null,";
    char separator = '{';
    for (const auto& [module, version] : versions) {
      json_ += std::exchange(separator, ',');
      AppendJsonString(module, json_);
      json_ += ':';
      json_ += std::to_string(version);
    }
    json_ += '}';
  }
  json_ += ']';
}

std::string NestingEncoder::Finish() && { return std::move(json_ += '}'); }

void AppendJsonString(std::string_view text, std::string& json) {
  static constexpr std::array<uint8_t, 256> kIsUnusual = [] {
    std::array<uint8_t, 256> table{};
    for (size_t byte = 0; byte < table.size(); ++byte) {
      table[byte] = byte < ' ' || byte > '~' || byte == '"' || byte == '\\' ? 1 : 0;
    }
    return table;
  }();
  uint8_t unusual = 0;
  for (const unsigned char byte : text) unusual |= kIsUnusual[byte];
  if (unusual != 0) {
    json += Json(text).dump();
  } else {
    json += '"';
    json += text;
    json += '"';
  }
}

}  // namespace shardkeep
