#include "ckpt/view.h"

#include <algorithm>

#include "ckpt/base/fail.h"
#include "ckpt/io/file_util.h"
#include "ckpt/io/path.h"
#include "ckpt/io/staging_directory.h"
#include "ckpt/native/chosen_copies.h"
#include "ckpt/native/format/view_image.h"
#include "ckpt/native/manifest_file.h"
#include "ckpt/native/native_source.h"

namespace shardkeep {
namespace {

// Returns whether `path` is a view. A view has an attribute on its root group, whose header is at
// the start of the file.
bool IsView(FileSystem& fs, const std::string& path) {
  if (!IsFile(fs, path)) return false;
  const std::string start = ReadStart(*fs.OpenForRead(path), 16 * kKiB);
  return start.starts_with("\x89HDF") && start.find(kViewAttribute) != std::string::npos;
}

// Returns the path by which `view` refers to `checkpoint`. It is relative if the checkpoint is at
// or below the view's directory, so that the two can move together.
std::string PathFromView(FileSystem& fs, const std::string& view, const std::string& checkpoint) {
  const std::string base = fs.RealPath(ParentPath(view));
  const std::string directory = fs.RealPath(checkpoint);
  if (directory == base) return ".";
  return directory.starts_with(base + "/") ? directory.substr(base.size() + 1) : directory;
}

}  // namespace

void WriteView(const Source& checkpoint, const std::string& path, const Context& context,
               bool overwrite) {
  FileSystem& fs = context.fs();
  const auto* native = dynamic_cast<const NativeSource*>(&WithEveryCopy(checkpoint));
  if (native == nullptr) {
    Fail(ErrorKind::kUnsupported,
         "{}: a view refers to HDF5 shards, and this {} checkpoint has none. Run 'shardkeep "
         "convert' first.",
         checkpoint.path(), checkpoint.contents().format);
  }
  if (fs.Stat(path)) {
    if (!IsView(fs, path)) {
      Fail(ErrorKind::kAlreadyExists,
           "{}: this exists already, and is no view. Choose another path.", path);
    }
    if (!overwrite) {
      Fail(ErrorKind::kAlreadyExists, {{"To replace it", {Set(Option::kOverwrite)}}},
           "{}: this exists already. Choose another path.", path);
    }
  }
  if (const auto problem = FindMissingShard(fs, checkpoint.path(), native->manifest())) {
    native->CheckNotReplaced();
    Fail(ErrorKind::kCorrupt, "{} Copy it again, or use an earlier checkpoint.", *problem);
  }
  Manifest manifest = native->manifest();
  manifest.catalog.tensors = native->tensors();
  const std::string image = BuildViewImage(manifest, PathFromView(fs, path, checkpoint.path()));
  StagingDirectory staging(fs, path);
  WriteFile(fs, JoinPath(staging.directory(), "view"), AsBytes(image));
  staging.PublishFile("view", overwrite);
}

}  // namespace shardkeep
