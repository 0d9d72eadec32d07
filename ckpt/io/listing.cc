#include "ckpt/io/listing.h"

#include "ckpt/io/network.h"
#include "ckpt/io/path.h"

namespace shardkeep {

Listing ListWithLinks(FileSystem& fs, const std::string& directory) {
  if (auto* lister = dynamic_cast<LinkLister*>(&fs)) return lister->ListWithLinks(directory);
  Listing listing{.names = fs.List(directory)};
  listing.links = LinksAmong(fs, directory, listing.names);
  return listing;
}

std::vector<std::string> LinksAmong(FileSystem& fs, const std::string& directory,
                                    std::vector<std::string> names) {
  ForEachFile(std::ssize(names), [&](int64_t i) {
    const std::optional<FileInfo> entry = fs.StatLink(JoinPath(directory, names[i]));
    if (!entry || entry->type != FileInfo::Type::kSymlink) names[i].clear();
  });
  std::erase(names, "");
  return names;
}

}  // namespace shardkeep
