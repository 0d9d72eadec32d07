// `shardkeep reshard` writes a native checkpoint that is cut for a parallel layout.
#include <memory>

#include "apps/command.h"
#include "apps/conversion.h"
#include "ckpt/model/source.h"

namespace shardkeep {

Command ReshardCommand() {
  const auto arguments = std::make_shared<ConversionArguments>();
  arguments->format = kNativeFormat;
  std::string& layout = arguments->layout.emplace();
  return {
      .name = "reshard",
      .summary = "Write a checkpoint in the native format, cut for a parallel layout",
      .examples =
          "  shardkeep reshard gpt2/ cut/ --layout tp=2,pp=2\n"
          "  mpirun -n 3 shardkeep reshard cut/ fsdp/ --layout dp=3\n\n"
          "Any layout loads from any other; a matching one makes each rank read one file.",
      .arguments = ConversionOptions(
          *arguments, {{"--layout", "L", "Like tp=2,pp=2,dp=4; also vpp and ep", &layout}}),
      .is_collective = true,
      .run = [arguments](const Context& context) { return RunConversion(*arguments, context); }};
}

}  // namespace shardkeep
