// Text, tokenized once into a file that is named for the contents of text and tokenizer.
#pragma once

#include <string>

#include "train/data/dataset.h"
#include "train/data/token_file.h"

namespace shardkeep::train {

// Returns the path of the token file for `text`, having checked every byte of it, or written it.
// A kill leaves at most a partial file under another name, which a later call removes. Several
// processes may do this at once. Needs `options.tokenizer`. Not collective.
std::string EnsureTokenCache(const ReadableFile& text, const DatasetOptions& options,
                             const Context& context);

// Opens what EnsureTokenCache has returned, maybe to another rank.
TokenFile OpenTokenCache(FileSystem& fs, const std::string& path);

}  // namespace shardkeep::train
