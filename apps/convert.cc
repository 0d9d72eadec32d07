// `shardkeep convert` writes a checkpoint in another format, dtype or layout.
#include <memory>

#include <fmt/format.h>

#include "apps/command.h"
#include "apps/conversion.h"
#include "convert/formats/table.h"

namespace shardkeep {

Command ConvertCommand() {
  const auto arguments = std::make_shared<ConversionArguments>();
  const std::vector<std::string> formats = WritableFormatNames();
  return {
      .name = "convert",
      .summary = "Write a checkpoint in another format, dtype or layout",
      .examples =
          "  shardkeep convert gpt2/ native/\n"
          "  shardkeep convert run/ exported/ --to hf --dtype bf16\n"
          "  shardkeep convert llama/ megatron/ --to megatron --layout tp=2,pp=2\n"
          "  shardkeep convert run/ weights.safetensors --include 'model.*' --rename model.=\n\n"
          "The order is filter, rename, translate, cast, layout.\n"
          "--include, --exclude and --rename repeat.",
      .arguments = ConversionOptions(
          *arguments, {{"--to", "FORMAT", Alternatives(formats) + " (default: by DST's extension)",
                        &arguments->format, fmt::to_string(fmt::join(formats, " "))},
                       {"--layout", "L",
                        fmt::format("Cut a {} checkpoint like tp=2,pp=2,dp=4",
                                    Alternatives(WritableFormatNames(CanBeCut))),
                        &arguments->layout},
                       {"--max-shard-size", "SIZE",
                        fmt::format("Largest file of weights for {} (default: 5GB)",
                                    ModelDirectoryFormatName()),
                        &arguments->max_shard_size}}),
      .is_collective = true,
      .run = [arguments](const Context& context) { return RunConversion(*arguments, context); }};
}

}  // namespace shardkeep
