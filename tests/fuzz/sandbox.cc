#include "tests/fuzz/sandbox.h"

#include <array>
#include <stdexcept>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/io/file_util.h"
#include "ckpt/io/path.h"
#include "ckpt/load.h"
#include "ckpt/verify.h"
#include "convert/open_source.h"

namespace shardkeep::fuzz {
namespace {

// Returns whether `source` is small enough to read. A few bytes may rightly stand for a huge
// tensor, as a broadcast view does.
bool IsSmall(const Source& source) {
  constexpr int64_t kMostBytes = 256 * kKiB;
  int64_t room = kMostBytes;
  for (const TensorInfo& tensor : source.tensors()) {
    room -= tensor.size_bytes();
    if (room < 0) return false;
  }
  for (const ObjectInfo& object : source.objects()) {
    room -= object.size_bytes;
    if (room < 0) return false;
  }
  return true;
}

}  // namespace

bool Try(const std::function<void()>& action) {
  try {
    action();
    return true;
  } catch (const Error&) {
    return false;
  }
}

void Require(bool holds, std::string_view what) {
  if (!holds) throw std::logic_error("expected that " + std::string(what));
}

Sandbox::Sandbox(testing::MemoryDisk disk)
    : disk_(std::move(disk)),
      fs_(disk_),
      context_{.file_system = &fs_, .threads = 1, .on_note = [](const std::string&) {}} {}

void Sandbox::Put(const std::string& path, std::string_view bytes) {
  fs_.CreateDirectories(ParentPath(path));
  fs_.Remove(path);
  WriteFile(fs_, path, AsBytes(bytes));
}

void Sandbox::Use(const std::string& path) {
  const SourcePtr source = OpenSource(path, context_);
  for (size_t i = 0; i < source->tensors().size(); ++i) source->PlacesOf(i);
  if (!IsSmall(*source)) return;
  const bool is_sound = Verify(*source, context_).ok();
  for (const ObjectInfo& object : source->objects()) source->ReadObject(object.name);
  // The tensors' size, which the fuzzer is likely to change, picks one format. Only the native
  // format holds every dtype.
  constexpr std::array kFormats = {Format::kSafetensors, Format::kTorch, Format::kDcp,
                                   Format::kShardkeep};
  const Format format = kFormats[source->contents().TensorBytes() / 4 % 4];
  if (!Try([&] { ConvertAndVerify(source, {.format = format}); }))
    ConvertAndVerify(source, {.format = Format::kShardkeep});
  if (!is_sound) Fail(ErrorKind::kCorrupt, "{} is damaged", path);
}

void Sandbox::ConvertAndVerify(const SourcePtr& source, ConvertOptions options) {
  options.max_memory_bytes = 16 * kGiB;  // The sanitizers' own memory counts as resident.
  options.overwrite = true;
  Convert(source, "/out", context_, options);
  if (options.dry_run) return;
  try {
    const VerifyReport report = Verify(*OpenSource("/out", context_), context_);
    Require(report.ok(), "a conversion's result is sound");
  } catch (const Error& error) {
    Require(false, fmt::format("a conversion's result opens, but: {}", error.what()));
  }
}

}  // namespace shardkeep::fuzz
