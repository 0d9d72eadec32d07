// Lists a directory, and tells which of its entries are symbolic links.
#pragma once

#include <string>
#include <vector>

#include "ckpt/io/file_system.h"

namespace shardkeep {

struct Listing {
  std::vector<std::string> names;  // The names of all entries, sorted.
  std::vector<std::string> links;  // The names of the symbolic links, sorted.
};

// A FileSystem is also a LinkLister if its listings tell the types of the entries.
class LinkLister {
 public:
  virtual ~LinkLister() = default;

  virtual Listing ListWithLinks(const std::string& directory) = 0;
};

// Lists `directory`. Unless `fs` is a LinkLister, this takes a call for each entry.
Listing ListWithLinks(FileSystem& fs, const std::string& directory);

// Returns those of `names` that are symbolic links in `directory`, with a call for each.
std::vector<std::string> LinksAmong(FileSystem& fs, const std::string& directory,
                                    std::vector<std::string> names);

}  // namespace shardkeep
