// Text, tokenized once into a file that is named for its contents and the way of reading it.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "train/data/dataset.h"
#include "train/data/token_file.h"
#include "train/data/token_sink.h"

namespace shardkeep::train {

struct Encoding {
  std::string name;                           // With the tokenizer, it decides what `parse` gives.
  std::function<uint64_t(TokenSink&)> parse;  // Returns the CRC of the text's file.
};

// Returns the path of the token file for `text`, having checked every byte of it, or written it.
// A kill leaves at most a partial file under another name, which a later call removes. Several
// processes may do this at once. Not collective.
std::string EnsureTokenCache(const ReadableFile& text, const Encoding& encoding,
                             const DatasetOptions& options, const Context& context);

// Opens what EnsureTokenCache has returned, maybe to another rank.
TokenFile OpenTokenCache(FileSystem& fs, const std::string& path);

}  // namespace shardkeep::train
