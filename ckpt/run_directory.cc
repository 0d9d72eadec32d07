#include "ckpt/run_directory.h"

#include <algorithm>

#include "ckpt/agreement.h"
#include "ckpt/base/archive.h"
#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/io/file_util.h"
#include "ckpt/io/path.h"
#include "ckpt/native/manifest_file.h"

namespace shardkeep {
namespace {

std::optional<std::string> WhyIncomplete(FileSystem& fs, const std::string& directory) {
  try {
    const std::optional<Manifest> manifest = ReadManifest(fs, directory);
    if (!manifest) return "it has no manifest, so its save has not finished.";
    return FindMissingShard(fs, directory, *manifest);
  } catch (const Error& error) {
    // Any other failure says nothing against the step, and going back would lose work.
    if (error.kind() != ErrorKind::kCorrupt) throw;
    return error.what();
  }
}

}  // namespace

std::vector<int64_t> ListSteps(FileSystem& fs, const std::string& run) {
  std::vector<int64_t> steps;
  if (!IsDirectory(fs, run)) return steps;
  for (const std::string& name : fs.List(run)) {
    if (const std::optional<int64_t> step = ParseStepName(name)) steps.push_back(*step);
  }
  std::ranges::sort(steps);
  return steps;
}

std::vector<std::string> ListStepPaths(const std::string& run, const Context& context) {
  RequireSamePath(run, context.group());
  std::vector<std::string> paths;
  const std::string found = context.group().OnRoot([&] {
    for (const int64_t step : ListSteps(context.fs(), run)) {
      const std::string directory = JoinPath(run, StepName(step));
      if (!IsUnfinishedSave(context.fs(), directory)) {
        paths.push_back(directory);
      } else {
        context.Note(fmt::format("passed over {}: its save has not finished.", directory));
      }
    }
    return Encode(paths);
  });
  Decode(found, paths);
  return paths;
}

std::string LatestCompleteStep(const std::string& run, const Context& context) {
  bool any_finished = false;
  for (std::vector<int64_t> steps = ListSteps(context.fs(), run); !steps.empty();
       steps.pop_back()) {
    std::string directory = JoinPath(run, StepName(steps.back()));
    const std::optional<std::string> reason = WhyIncomplete(context.fs(), directory);
    if (!reason) return directory;
    context.Note(fmt::format("passed over {}: {}", directory, *reason));
    any_finished = any_finished || !IsUnfinishedSave(context.fs(), directory);
  }
  if (!any_finished)
    Fail(ErrorKind::kNotFound, "{}: no step of this run is complete, as no save has finished yet.",
         run);
  Fail(ErrorKind::kCorrupt, "{}: no step of this run is complete. Restore one from a copy.", run);
}

}  // namespace shardkeep
