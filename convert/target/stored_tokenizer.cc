#include "convert/target/stored_tokenizer.h"

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/io/file_util.h"
#include "ckpt/model/naming.h"
#include "ckpt/native/manifest_file.h"
#include "convert/formats/table.h"
#include "convert/open_source.h"
#include "convert/side_files/names.h"
#include "convert/side_files/tokenizer_files.h"

namespace shardkeep {

void RequireTokenizerSurvives(const std::string& path, const Source& incoming,
                              const std::vector<std::string>& excluded, FileSystem& fs) {
  if (HasTokenizer(SideFileNames(incoming))) return;
  const bool is_file = IsFile(fs, path);
  if (!is_file && !HasNativeFiles(fs, path)) return;
  std::vector<std::string> names;
  try {
    const SourcePtr old = OpenSource(path, QuietContext(fs));
    if (is_file || TraitsOf(old->contents()).is_native) names = SideFileNames(*old);
  } catch (const Error& error) {
    // A damaged checkpoint can be replaced too.
    if (error.kind() == ErrorKind::kIo) throw;
  }
  std::erase_if(names, [&](const std::string& name) {
    return MatchesAnyGlob(excluded, std::string(kFilePrefix) + name);
  });
  if (!HasTokenizer(names)) return;
  std::string flags;
  for (const std::string& name : names) {
    if (HasTokenizer({&name, 1})) flags += " --exclude " + Quoted(std::string(kFilePrefix) + name);
  }
  Fail(ErrorKind::kAlreadyExists,
       "{}: this checkpoint holds a tokenizer, which would be deleted with it, and the new one "
       "brings none. Give a directory with config.json and the tokenizer as --config, write to a "
       "new path, or give the tokenizer up with{}.",
       path, flags);
}

}  // namespace shardkeep
