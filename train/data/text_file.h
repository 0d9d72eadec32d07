#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "ckpt/base/progress.h"
#include "ckpt/io/file_system.h"

namespace shardkeep::train {

// Throws Error, saying what the file is instead, unless it starts as plain text does.
void RequirePlainText(const ReadableFile& file);

// Gives `use` the text in parts that end between characters, as Python's open() with "utf-8-sig"
// reads it: without a byte-order mark, and with LF for CRLF and CR. Returns the CRC of the file's
// bytes. Throws Error, naming the line, for what is not UTF-8.
uint64_t ReadText(const ReadableFile& file, const ProgressCallback& progress,
                  const std::function<void(std::string_view)>& use);

}  // namespace shardkeep::train
