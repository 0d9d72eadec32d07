// Reads UTF-8 text files, and refuses files that are not text. Files that are compressed with gzip
// are decompressed as they are read.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "ckpt/base/progress.h"
#include "ckpt/io/file_system.h"

namespace shardkeep::train {

// Returns the first 64 KiB or so of `file`, without a byte-order mark. Throws Error, saying what
// the file is instead, if it has NUL bytes or the signature of a known binary format.
std::string ReadTextStart(const ReadableFile& file);

// Returns whether `start` opens as a JSON object or a list of objects does, with a quoted key and a
// colon.
bool StartsAsJson(std::string_view start);

// Throws Error, saying what `file` is instead, unless it starts as plain prose does.
void RequirePlainText(const ReadableFile& file);

// Gives `use` the text of `file` in parts that end between characters. The text is as Python's
// open() with "utf-8-sig" reads it: without a byte-order mark, and with LF for CRLF and CR. Returns
// the CRC of the file's bytes. Throws Error, naming the line, if the text is not UTF-8.
uint64_t ReadText(const ReadableFile& file, const ProgressCallback& progress,
                  const std::function<void(std::string_view)>& use);

// Reads `file` as ReadText does, but calls use(number, line) for each line. Lines are numbered from
// 1, and lack their line ends.
uint64_t ReadLines(const ReadableFile& file, const ProgressCallback& progress,
                   const std::function<void(int64_t, std::string_view)>& use);

}  // namespace shardkeep::train
