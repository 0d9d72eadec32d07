#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "ckpt/base/progress.h"
#include "ckpt/io/file_system.h"

namespace shardkeep::train {

// All of these take a file that is compressed with gzip as what it holds.

// The first 64 KiB or so, without a byte-order mark. Throws Error, saying what the file is instead,
// if it is binary or in another encoding.
std::string ReadTextStart(const ReadableFile& file);

// Whether a text opens as an object does, or a list of them: with a quoted key and a colon.
bool StartsAsJson(std::string_view start);

// Throws Error, saying what the file is instead, unless it starts as prose does.
void RequirePlainText(const ReadableFile& file);

// Gives `use` the text in parts that end between characters, as Python's open() with "utf-8-sig"
// reads it: without a byte-order mark, and with LF for CRLF and CR. Returns the CRC of the file's
// bytes. Throws Error, naming the line, for what is not UTF-8.
uint64_t ReadText(const ReadableFile& file, const ProgressCallback& progress,
                  const std::function<void(std::string_view)>& use);

// The same by lines, which are numbered from 1 and lack their ends.
uint64_t ReadLines(const ReadableFile& file, const ProgressCallback& progress,
                   const std::function<void(int64_t, std::string_view)>& use);

}  // namespace shardkeep::train
