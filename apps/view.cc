// `shardkeep view` writes an HDF5 file through which h5py reads a native checkpoint's whole
// tensors.
#include "ckpt/view.h"

#include <memory>

#include <fmt/core.h>

#include "apps/command.h"
#include "apps/output.h"
#include "ckpt/base/text.h"
#include "ckpt/native/same_checkpoint.h"
#include "convert/open_source.h"

namespace shardkeep {
namespace {

struct ViewFlags {
  std::string path;
  std::string out;
  bool overwrite = false;
};

int Run(const ViewFlags& options, const Context& context) {
  const SourcePtr source = OpenSource(options.path, context);
  RequireSamePath(options.out, context.group());
  context.group().OnRoot([&] { WriteView(*source, options.out, context, options.overwrite); });
  if (context.group().rank() != 0) return kExitSuccess;
  PrintLine(fmt::format("Wrote {}: a view of {} in {}.", options.out,
                        Counted(std::ssize(source->tensors()), "tensor"), source->path()));
  PrintLine(
      "It refers to the shards and is unchecked: floats read as NaN once a shard is moved or "
      "gone.");
  constexpr int64_t kManyFiles = 200;
  if (const int64_t files = std::ssize(source->contents().files); files > kManyFiles) {
    context.Note(
        fmt::format("HDF5 keeps every shard open, and takes one that it cannot open for gone. "
                    "Raise 'ulimit -n' well above {} where you read this view.",
                    files));
  }
  return kExitSuccess;
}

}  // namespace

Command ViewCommand() {
  const auto options = std::make_shared<ViewFlags>();
  return {.name = "view",
          .summary = "Write a small HDF5 file through which h5py reads whole tensors",
          .examples =
              "  shardkeep view cut/ cut.h5\n"
              "  python -c \"import h5py; print(h5py.File('cut.h5')['wte.weight'][:2])\"",
          .arguments = {{"PATH", "", "A native checkpoint or a run directory", &options->path},
                        {"OUT", "", "The HDF5 file to write", &options->out},
                        {"--overwrite", "", "Replace an earlier view", &options->overwrite}},
          .is_collective = true,
          .run = [options](const Context& context) { return Run(*options, context); }};
}

}  // namespace shardkeep
