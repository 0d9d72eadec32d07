#include "ckpt/native/same_checkpoint.h"

#include <algorithm>
#include <vector>

#include "ckpt/base/archive.h"
#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/digest/crc64.h"
#include "ckpt/io/path.h"

namespace shardkeep {
namespace {

void RequireSame(std::string_view identity, const std::string& path, std::string_view what,
                 const Group& group) {
  const uint64_t fingerprint = Crc64(AsBytes(identity));
  if (group.AllEqual(fingerprint)) return;
  const std::vector<std::string> ranks = group.Collect([&] { return Encode(fingerprint, path); });
  group.OnRoot([&] {
    uint64_t other = fingerprint;
    std::string other_path;
    size_t rank = 0;
    while (other == fingerprint) Decode(ranks.at(++rank), other, other_path);
    Fail(ErrorKind::kInvalidArgument,
         "the ranks gave different {}: {} on rank 0, but {} on rank {}. They share one checkpoint, "
         "so give all the same. For one of its own, a rank must work alone.",
         what, Quoted(path), Quoted(other_path), rank);
  });
}

}  // namespace

void RequireSamePath(const std::string& path, const Group& group) {
  RequireSame(PlainPath(path), path, "paths", group);
}

void RequireSameSource(const Source& source, const Group& group) {
  if (group.size() == 1) return;
  const auto has_digest = [](const auto& entry) { return entry.digest.has_value(); };
  const bool known_by_contents = std::ranges::all_of(source.tensors(), has_digest) &&
                                 std::ranges::all_of(source.objects(), has_digest);
  std::string summary = known_by_contents ? "" : PlainPath(source.path());
  for (const TensorInfo& tensor : source.tensors()) {
    summary += tensor.name;
    AppendScalar(summary, tensor.dtype);
    for (const int64_t extent : tensor.shape) AppendScalar(summary, extent);
    AppendScalar(summary, tensor.digest.value_or(0));
  }
  for (const ObjectInfo& object : source.objects()) {
    summary += object.name;
    AppendScalar(summary, object.digest.value_or(0));
  }
  RequireSame(summary, source.path(), "checkpoints", group);
}

}  // namespace shardkeep
