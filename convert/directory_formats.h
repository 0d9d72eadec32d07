// Which of other tools' formats a directory is in.
#pragma once

#include <string>
#include <string_view>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep {

struct DirectoryFormat {
  std::string_view name;
  bool (*matches)(FileSystem&, const std::string&);
  SourcePtr (*open)(const std::string&, const Context&);
};

// Null if it is in none.
const DirectoryFormat* FindDirectoryFormat(FileSystem& fs, const std::string& directory);

// Of any format, the native one too. For a hint, so a path that cannot be read is none.
bool SeemsCheckpointDirectory(FileSystem& fs, const std::string& path);

}  // namespace shardkeep
