#include "convert/translate/arguments.h"

#include <set>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/containers/pickle/python.h"

namespace shardkeep {

std::optional<Variables> ReadArgs(const Source& source) {
  const std::optional<size_t> index = source.FindObject(kArgsObject);
  if (!index || source.objects()[*index].is_bytes) return std::nullopt;
  const Value object = source.ReadObject(kArgsObject);
  const Value* fields = IsInstance(object) ? FindField(object.content(), "state") : &object;
  if (fields == nullptr || fields->kind() != Value::Kind::kDict) return std::nullopt;
  Variables args;
  for (const auto& [key, value] : fields->entries()) {
    if (const std::optional<std::string> name = StringOf(&key)) args[*name] = value;
  }
  // Many other training scripts save their arguments under the same name.
  if (!args.contains("num_attention_heads") || !args.contains("hidden_size")) return std::nullopt;
  return args;
}

Value ArgsObject(const Variables& args) {
  return Instance(std::string(kNamespaceClass), Value::Dict({args.begin(), args.end()}));
}

bool AreFromCommandLine(const Variables& args) {
  return !args.contains(kSpellingArgument) && !args.contains(kSettingsArgument);
}

std::string OriginOf(const Variables& args) {
  const Value file = Evaluate(kSettingsArgument, args);
  return Printable(StringOf(&file).value_or("the stored arguments"));
}

bool IsNeutral(const std::string& name, const Value& value) {
  return value.kind() == Value::Kind::kNull ||
         AreEqual(value, Evaluate(MegatronRules().megatron.neutral.at(name), {}));
}

Variables EvaluateAll(const Assignments& assignments, const Variables& variables) {
  Variables results;
  for (const auto& [name, expression] : assignments)
    results[name] = Evaluate(expression, variables);
  return results;
}

Variables WithDerived(Variables args, const Translation& translation) {
  for (const Translation* rules : {&MegatronRules().megatron, &translation}) {
    for (const auto& [name, value] : EvaluateAll(rules->derived, args)) args[name] = value;
  }
  return args;
}

Variables WithFactsOf(const Source& source, Variables args) {
  std::set<std::string> modules;
  for (const TensorInfo& tensor : source.tensors()) {
    modules.insert(tensor.name.substr(0, tensor.name.find('.')));
    if (tensor.name == kWordEmbeddings && !tensor.shape.empty())
      args["padded_vocab_size"] = tensor.shape[0];
  }
  args["modules"] = Value::List({modules.begin(), modules.end()});
  return args;
}

int64_t SizeOf(std::string_view expression, const Variables& variables, int64_t most,
               const std::string& path) {
  const Value size = Evaluate(expression, variables);
  if (size.kind() == Value::Kind::kInt && size.AsInt() >= 1 && size.AsInt() <= most)
    return size.AsInt();
  const std::string settings = DescribeNames(expression, variables);
  Fail(ErrorKind::kInvalidArgument,
       "{}: one of the model's sizes is {}, and must be a number from 1 to {}. {}. Check that the "
       "configuration or the stored arguments are complete.",
       path, FormatValue(size), most,
       settings.empty() ? "The rule file gives it as " + Quoted(expression)
                        : "In Megatron's terms, " + settings);
}

int64_t PaddedVocabulary(int64_t size, const Variables& args, int64_t tp, const std::string& path) {
  return RoundUp(size, SizeOf("make_vocab_size_divisible_by", args, 1 << 16, path) * tp);
}

ModelConfig ArgsAsConfig(const Source& source) {
  ModelConfig config{.values = WithDerived(ReadArgs(source).value_or(Variables()))};
  for (const auto& [name, value] : config.values) {
    if (value.kind() == Value::Kind::kInt) config.sizes[name] = value.AsInt();
  }
  return config;
}

}  // namespace shardkeep
