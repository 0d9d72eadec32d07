#include "apps/json_output.h"

#include <cmath>
#include <cstdio>
#include <utility>

#include "apps/progress_bar.h"

namespace shardkeep {

void PrintJson(const JsonOutput& json) {
  ClearProgressBar();
  std::puts(json.dump(1, ' ', true, JsonOutput::error_handler_t::replace).c_str());
}

JsonOutput NumberToJson(double number) {
  if (std::isnan(number)) return "NaN";
  if (std::isinf(number)) return number > 0 ? "Infinity" : "-Infinity";
  return number;
}

void AppendMember(JsonOutput& object, std::string key, JsonOutput value) {
  object.get_ref<JsonOutput::object_t&>().emplace_back(std::move(key), std::move(value));
}

JsonOutput ValueToJson(const Value& value) {
  using enum Value::Kind;
  JsonOutput json;
  switch (value.kind()) {
    case kNull:
      break;
    case kBool:
      return value.AsBool();
    case kInt:
      return value.AsInt();
    case kFloat:
      return NumberToJson(value.AsFloat());
    case kString:
      return value.AsString();
    case kBytes:
      return {{"bytes", value.AsBytes().size()}};
    case kList:
    case kTuple:
      json = JsonOutput::array();
      for (const Value& item : value.items()) json.push_back(ValueToJson(item));
      break;
    case kDict:
      json = JsonOutput::object();
      for (const auto& [key, item] : value.entries()) {
        AppendMember(json, key.kind() == kString ? key.AsString() : FormatValue(key, 4096),
                     ValueToJson(item));
      }
      break;
    case kTagged:
      return {{"type", value.tag()}, {"value", ValueToJson(value.content())}};
  }
  return json;
}

}  // namespace shardkeep
