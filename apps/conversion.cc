#include "apps/conversion.h"

#include "apps/output.h"
#include "apps/tensor_table.h"
#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/convert.h"
#include "convert/formats/table.h"
#include "convert/open_source.h"
#include "convert/option_text.h"

namespace shardkeep {
namespace {

PrefixChange ParseRename(const std::string& text) {
  const size_t equals = text.find('=');
  if (equals == std::string::npos) {
    Fail(ErrorKind::kInvalidArgument,
         "--rename {} has no '='. Write it like old.prefix.=new.prefix.", Quoted(text));
  }
  return {text.substr(0, equals), text.substr(equals + 1)};
}

ConvertOptions Parse(const ConversionArguments& arguments) {
  ConvertOptions options{.include = arguments.include,
                         .exclude = arguments.exclude,
                         .rules_path = arguments.rules.value_or(""),
                         .config_path = arguments.config.value_or(""),
                         .overwrite = arguments.overwrite,
                         .dry_run = arguments.dry_run,
                         .master_weights = arguments.master_weights,
                         .keep_dtype = arguments.keep_dtype,
                         .allow_incomplete = arguments.allow_incomplete,
                         .take_first = arguments.take_first};
  if (arguments.format) options.format = ParseFormat(*arguments.format);
  if (arguments.layout) options.layout = ParseLayout(*arguments.layout);
  if (arguments.names) options.naming = ParseNaming(*arguments.names, "--names");
  if (arguments.dtype) options.dtype = ParseTargetDType(*arguments.dtype, "--dtype");
  if (arguments.max_memory)
    options.max_memory_bytes = ParseSize(*arguments.max_memory, "--max-memory");
  if (arguments.max_shard_size) {
    options.max_shard_bytes = ParseSize(*arguments.max_shard_size, "--max-shard-size");
  }
  for (const std::string& text : arguments.renames) options.renames.push_back(ParseRename(text));
  return options;
}

void Print(const ConvertReport& report, const ConversionArguments& arguments) {
  PrintLine(fmt::format(
      "{} {} ({}): {} in {}{}.", arguments.dry_run ? "Would write" : "Wrote", arguments.target,
      FormatName(report.format), Summarize(report.contents),
      Counted(std::ssize(report.files), TraitsOf(report.format).is_native ? "shard" : "file"),
      report.unchecked.empty() ? "" : "; " + report.unchecked));
  if (!arguments.dry_run) return;
  PrintFoldedTensors(report.contents.tensors);
  Table files({"FILE", "SIZE"}, {1});
  for (const StoredFile& file : report.files)
    files.AddRow({file.path, FormatBytes(file.size_bytes)});
  files.Print();
}

}  // namespace

std::vector<Argument> ConversionOptions(ConversionArguments& into,
                                        const std::vector<Argument>& own) {
  std::vector<Argument> arguments = {
      {"SRC", "", "A checkpoint in any supported format", &into.source},
      {"DST", "", "Where to write the new one", &into.target},
      {"--rules", "FILE", "The architecture's rule file, or a built-in one's name", &into.rules},
      {"--config", "FILE",
       "The model's config.json, or a directory with its weights and other files", &into.config},
      {"--include", "GLOB", "Keep only these names", &into.include},
      {"--exclude", "GLOB", "Leave these names out", &into.exclude},
      {"--rename", "OLD=NEW", "Replace a prefix of names", &into.renames},
      {"--names", "WHOSE", "Translate weights and optimizer state to the names of hf or megatron",
       &into.names, "hf megatron"},
      {"--dtype", "T", "Round floating-point weights to bf16, f16, f32 or f64", &into.dtype,
       "bf16 f16 f32 f64"},
      {"--keep-dtype", "GLOB", "Further tensors that --dtype leaves alone", &into.keep_dtype},
      {"--allow-incomplete", "", "Export a part of a model on purpose", &into.allow_incomplete},
      {"--take-first", "GLOB", "Of copies that differ between ranks, take the lowest rank's",
       &into.take_first},
      {"--master-weights", "", "Take the optimizer's FP32 copies in place of the rounded weights",
       &into.master_weights},
      {"--max-memory", "SIZE", "Bound on each process's resident memory (default: 1GiB)",
       &into.max_memory},
      {"--overwrite", "", "Replace a checkpoint at DST; other files there stay", &into.overwrite},
      {"--dry-run", "", "Show what would be written", &into.dry_run}};
  arguments.insert(arguments.begin() + 2, own.begin(), own.end());
  return arguments;
}

int RunConversion(const ConversionArguments& arguments, const Context& context) {
  const ConvertOptions options = Parse(arguments);
  const ConvertReport report =
      Convert(OpenSource(arguments.source, context), arguments.target, context, options);
  if (context.group().rank() == 0) Print(report, arguments);
  return kExitSuccess;
}

}  // namespace shardkeep
