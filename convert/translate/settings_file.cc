#include "convert/translate/settings_file.h"

#include <yaml-cpp/yaml.h>

#include <cstdint>
#include <map>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/model/megatron/state.h"

namespace shardkeep {
namespace {

// Real files have some tens of kilobytes, and yaml-cpp needs many times a file's size in memory.
constexpr int64_t kMaxYamlBytes = 4 * kMiB;
// YAML aliases let a small file stand for an endless value, so only this many nodes are visited.
constexpr int64_t kMaxYamlNodes = 1 << 18;
constexpr int kMaxYamlDepth = 16;

using YamlFields = std::map<std::string, YAML::Node>;

Value ScalarOf(const YAML::Node& node) {
  const bool is_quoted = node.Tag() == "!" || node.Tag() == "tag:yaml.org,2002:str";
  if (is_quoted) return node.Scalar();
  if (int64_t whole = 0; YAML::convert<int64_t>::decode(node, whole)) return whole;
  if (double number = 0; YAML::convert<double>::decode(node, number)) return number;
  if (bool flag = false; YAML::convert<bool>::decode(node, flag)) return flag;
  return node.Scalar();
}

class YamlReader {
 public:
  // Returns the entries of a mapping, with those that "<<" merges into it. Other nodes have none.
  YamlFields FieldsOf(const YAML::Node& node, int depth = 0) {
    YamlFields fields;
    if (!node.IsMap()) return fields;
    YamlFields merged;
    for (const auto& entry : node) {
      Visit(entry.first, depth);
      const std::string key = entry.first.Scalar();
      if (key != "<<") {
        // The old entry is erased, because assigning to a YAML::Node would change the document.
        fields.erase(key);
        fields.emplace(key, entry.second);
      } else if (entry.second.IsSequence()) {
        for (const YAML::Node& item : entry.second) merged.merge(FieldsOf(item, depth + 1));
      } else {
        merged.merge(FieldsOf(entry.second, depth + 1));
      }
    }
    fields.merge(merged);
    return fields;
  }

  YamlFields Section(const YamlFields& parent, const std::string& key) {
    const auto found = parent.find(key);
    return found != parent.end() ? FieldsOf(found->second) : YamlFields();
  }

  Variables ValuesOf(const YamlFields& fields) {
    Variables values;
    for (const auto& [key, node] : fields) {
      if (!key.starts_with('_')) values[key] = ValueOf(node, 0);
    }
    return values;
  }

  static std::string TargetOf(const YamlFields& fields) {
    const auto found = fields.find("_target_");
    return found != fields.end() ? found->second.Scalar() : "";
  }

 private:
  void Visit(const YAML::Node& node, int depth) {
    if (++nodes_ > kMaxYamlNodes || depth > kMaxYamlDepth)
      throw YAML::Exception(node.Mark(), "the values are too many or nested too deeply");
  }

  Value ValueOf(const YAML::Node& node, int depth) {
    Visit(node, depth);
    if (node.IsScalar()) return ScalarOf(node);
    if (node.IsSequence()) {
      Value::Items items;
      for (const YAML::Node& item : node) items.push_back(ValueOf(item, depth + 1));
      return Value::List(std::move(items));
    }
    const YamlFields fields = FieldsOf(node, depth + 1);
    if (fields.empty()) return {};
    const std::string target = TargetOf(fields);
    for (const char* package : {"torch.", "megatron.", "nemo."}) {
      if (target.starts_with(package)) return target.substr(target.rfind('.') + 1);
    }
    return target.empty() ? "a mapping" : target;
  }

  int64_t nodes_ = 0;
};

SettingsFile ParseSettings(const std::string& text, bool is_nemo) {
  YamlReader reader;
  const YamlFields root = reader.FieldsOf(YAML::Load(text));
  YamlFields model = reader.Section(root, is_nemo ? "config" : "model");
  SettingsFile file{.classes = {YamlReader::TargetOf(model)}};
  if (is_nemo) file.classes.push_back(YamlReader::TargetOf(root));
  // Megatron-Bridge's GPTModelConfig nests the TransformerConfig under "transformer", while a model
  // provider has the same settings as its own.
  model.merge(reader.Section(model, "transformer"));
  file.model = reader.ValuesOf(model);
  // A layer spec may have options bound to it, such as qk_l2_norm, which act as settings do.
  for (const auto& [name, value] :
       reader.ValuesOf(reader.Section(model, "transformer_layer_spec"))) {
    if (value == Value(true)) file.model[name] = value;
  }
  file.optimizer = reader.ValuesOf(is_nemo ? reader.Section(reader.Section(root, "optim"), "config")
                                           : reader.Section(root, "optimizer"));
  return file;
}

}  // namespace

std::vector<SettingsFile> ReadSettingsFiles(const Source& source) {
  std::vector<SettingsFile> files;
  for (const std::string_view object : {kBridgeSettingsObject, kNemoSettingsObject}) {
    const std::optional<size_t> index = source.FindObject(object);
    if (!index || !source.objects()[*index].is_bytes) continue;
    const std::string name(object.substr(kFilePrefix.size()));
    if (source.objects()[*index].size_bytes > kMaxYamlBytes) {
      Fail(ErrorKind::kUnsupported,
           "{}: {} has more than {}, which no model's settings need. Copy it again.", source.path(),
           name, FormatBytes(kMaxYamlBytes));
    }
    const std::string text = source.ReadObject(object).AsBytes();
    if (!IsUtf8(text))
      Fail(ErrorKind::kCorrupt, "{}: {} is not UTF-8 text. Copy it again.", source.path(), name);
    try {
      files.push_back(ParseSettings(text, object == kNemoSettingsObject));
    } catch (const YAML::Exception& error) {
      Fail(ErrorKind::kCorrupt, "{}: {} cannot be read at line {}: {}. Copy it again.",
           source.path(), name, error.mark.line + 1, Printable(error.msg));
    }
    files.back().name = name;
  }
  return files;
}

}  // namespace shardkeep
