#include "train/data/pairs.h"

#include <array>
#include <string>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/containers/json_file.h"
#include "train/data/text_file.h"

namespace shardkeep::train {
namespace {

using PairKeys = std::array<const char*, 2>;

// The keys that may name a source and its target. Those that the file's first line has are used for
// all lines.
constexpr auto kPairKeys = std::to_array<PairKeys>({{"source", "target"},
                                                    {"input", "target"},
                                                    {"inputs", "targets"},
                                                    {"input", "output"},
                                                    {"input_text", "target_text"},
                                                    {"prompt", "completion"},
                                                    {"src", "tgt"}});

[[noreturn]] void RefuseLine(const ReadableFile& file, int64_t line, std::string_view problem) {
  Fail(ErrorKind::kInvalidArgument,
       R"({}: line {}: {}. Each line must be an object like {{"source": "...", "target": "..."}}.)",
       file.path(), line, problem);
}

Json ParseLine(const ReadableFile& file, int64_t number, std::string_view line) {
  if (Trimmed(line).starts_with('[')) {
    RefuseLine(file, number, "this is a JSON array, which jq -c '.[]' makes lines of");
  }
  std::string problem = "this is no JSON object";
  try {
    Json value = Json::parse(line);
    if (value.is_object()) return value;
  } catch (const Json::parse_error& error) {
    problem = error.byte > line.size()
                  ? "the JSON is cut off"
                  : fmt::format("the JSON is malformed at byte {}", error.byte);
  } catch (const Json::exception&) {
    problem = "a number is out of range";
  }
  try {
    return ParseJsonObject(line, file.path());  // This parser accepts Python's NaN too.
  } catch (const Error&) {
    RefuseLine(file, number, problem);
  }
}

// Returns the entry of kPairKeys that `object` has, or the first entry if it has none. Throws Error
// if it has several, since a key such as "source" may just say where the line came from.
PairKeys KeysIn(const Json& object, const ReadableFile& file, int64_t number) {
  std::vector<PairKeys> found;
  for (const PairKeys& keys : kPairKeys) {
    if (object.contains(keys[0]) && object.contains(keys[1])) found.push_back(keys);
  }
  if (found.size() > 1) {
    RefuseLine(file, number,
               fmt::format("the pair may be '{}' and '{}', or '{}' and '{}'; keep only one of them",
                           found[0][0], found[0][1], found[1][0], found[1][1]));
  }
  if (found.empty() && object.contains("text")) {
    RefuseLine(file, number,
               "this is no pair; to learn from its 'text', extract that with jq -r .text");
  }
  const PairKeys keys = found.empty() ? kPairKeys.front() : found.front();
  // Beside an "instruction", the input is only a part of the source, and is mostly empty.
  if (object.contains("instruction") && std::string_view(keys[0]).starts_with("input")) {
    RefuseLine(file, number, "the 'instruction' would be lost; join it with the input");
  }
  return keys;
}

}  // namespace

uint64_t ParsePairs(const ReadableFile& file, SentencePiece& tokenizer, TokenSink& sink,
                    const Context& context) {
  sink.ExpectUpTo(tokenizer.largest_id());
  PairKeys keys = {};
  const uint64_t crc =
      ReadLines(file, context.progress, [&](int64_t number, std::string_view line) {
        if (Trimmed(line).empty()) return;
        const Json object = ParseLine(file, number, line);
        if (keys[0] == nullptr) keys = KeysIn(object, file, number);
        for (const char* key : keys) {
          const auto text = object.find(key);
          if (text == object.end()) RefuseLine(file, number, "there is no " + Quoted(key));
          if (!text->is_string()) RefuseLine(file, number, Quoted(key) + " is not a string");
          sink.Add(tokenizer.Encode(text->get_ref<const std::string&>()));
          sink.EndRecord();
        }
      });
  if (keys[0] == nullptr) RefuseLine(file, 1, "the file is empty");
  return crc;
}

Sample PairOf(std::vector<int32_t> source, std::vector<int32_t> target, const Task& task) {
  Sample sample{.ids = {task.start_id}, .labels = std::move(target), .source = std::move(source)};
  sample.ids.insert(sample.ids.end(), sample.labels.begin(), sample.labels.end());
  sample.labels.push_back(task.end_id);
  sample.source.push_back(task.end_id);
  return sample;
}

}  // namespace shardkeep::train
