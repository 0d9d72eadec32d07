#include "convert/containers/json_file.h"

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/model/limits.h"
#include "convert/containers/signatures.h"

namespace shardkeep {
namespace {

size_t NonFiniteLength(std::string_view text) {
  for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
    if (text.starts_with(word)) return word.size();
  }
  return 0;
}

// Returns `text` with null in place of NaN and Infinity. Throws Error (kCorrupt) if the JSON is
// nested too deeply, since copying and comparing a parsed value are recursive.
std::string WithoutNonFinite(std::string_view text, const std::string& origin) {
  std::string out;
  bool in_string = false;
  int depth = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    if (const size_t length = in_string ? 0 : NonFiniteLength(text.substr(i))) {
      out += "null";
      i += length - 1;
      continue;
    }
    const char c = text[i];
    out += c;
    if (in_string && c == '\\' && i + 1 < text.size()) out += text[++i];
    if (c == '"') in_string = !in_string;
    if (!in_string) depth += int{c == '{' || c == '['} - int{c == '}' || c == ']'};
    if (depth > kMaxValueDepth) {
      Fail(ErrorKind::kCorrupt, "{}: the JSON is nested more than {} deep.", origin,
           kMaxValueDepth);
    }
  }
  return out;
}

}  // namespace

Json ParseJsonObject(std::string_view text, const std::string& origin) {
  if (const auto failed_download = DescribeFailedDownload(text)) {
    Fail(ErrorKind::kCorrupt, "{}: {}", origin, *failed_download);
  }
  try {
    Json json = Json::parse(WithoutNonFinite(text, origin));
    if (json.is_object()) return json;
  } catch (const Json::exception& error) {
    const std::string_view cause = error.what();
    Fail(ErrorKind::kCorrupt,
         "{}: not valid JSON: {}. It must be JSON in UTF-8. Correct it, or copy it again.", origin,
         Printable(cause.substr(cause.find(']') + 2, 200)));
  }
  Fail(ErrorKind::kCorrupt, "{}: expected a JSON object, in braces.", origin);
}

std::string JsonString(const std::string& text) {
  return Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace shardkeep
