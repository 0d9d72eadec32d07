#include "train/data/text_file.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/digest/crc64.h"
#include "ckpt/io/file_util.h"
#include "convert/recognize.h"
#include "train/data/megatron_index.h"
#include "train/data/npy.h"
#include "train/data/utf8.h"

namespace shardkeep::train {
namespace {

constexpr int64_t kPartBytes = 64 * kKiB;
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

struct Signature {
  std::string_view magic;
  std::string_view description;
};

constexpr std::string_view kTable =
    "this is a Parquet or Arrow table. Write its text column to a plain text file.";

constexpr auto kSignatures = std::to_array<Signature>({
    {{"\xFF\xFE\0\0", 4}, "the text is in UTF-32. Convert it: iconv -f UTF-32 -t UTF-8."},
    {{"\0\0\xFE\xFF", 4}, "the text is in UTF-32. Convert it: iconv -f UTF-32 -t UTF-8."},
    {"\xFF\xFE", "the text is in UTF-16. Convert it: iconv -f UTF-16 -t UTF-8."},
    {"\xFE\xFF", "the text is in UTF-16. Convert it: iconv -f UTF-16 -t UTF-8."},
    {"\x1F\x8B", "the file is compressed with gzip. Unpack it first."},
    {"\x28\xB5\x2F\xFD", "the file is compressed with zstd. Unpack it first."},
    {"\xFD\x37zXZ", "the file is compressed with xz. Unpack it first."},
    {"BZh91AY&SY", "the file is compressed with bzip2. Unpack it first."},
    {"PK\x03\x04",
     "this is a zip archive, as .npz, .pt and .docx files are too. Unpack it, save its text as "
     "plain text, or save its token ids with numpy.save."},
    {"PAR1\x15", kTable},
    {{"ARROW1\0", 7}, kTable},
    {"\xFF\xFF\xFF\xFF", kTable},
    {"%PDF-", "this is a PDF document. Extract its text, as pdftotext does."},
    {kNpyMagic, "this is a NumPy array, where text is needed."},
    {kMegatronIndexMagic,
     "this is an index of Megatron's. For training, name it PREFIX.idx, beside its PREFIX.bin."},
});

// Whether the text opens as an object does, or a list of them: with a quoted key and a colon.
bool IsJson(std::string_view start) {
  const auto skip = [&](char c) {
    start = Trimmed(start);
    const bool is_there = start.starts_with(c);
    if (is_there) start.remove_prefix(1);
    return is_there;
  };
  skip('[');
  if (!skip('{') || !skip('"')) return false;
  start.remove_prefix(std::min(start.find('"'), start.size()));
  return skip('"') && skip(':');
}

std::optional<std::string> DescribeOtherThanText(std::string_view start, bool is_whole) {
  if (start.starts_with(kByteOrderMark)) start.remove_prefix(kByteOrderMark.size());
  if (start.empty()) return "the file is empty. Give one with text in it.";
  for (const auto& [magic, description] : kSignatures) {
    if (start.starts_with(magic)) return std::string(description);
  }
  if (start.find('\0') != std::string_view::npos) {
    return "the file has NUL bytes, so it is binary, or text in UTF-16. Save text as UTF-8, and "
           "token ids with numpy.save.";
  }
  if (IsJson(start)) {
    return "this is JSON or JSON Lines, and the model would learn its syntax. Extract the text "
           "first, as "
           "with: jq -r .text";
  }
  // A long file of markup is a corpus, not an error page.
  return is_whole ? DescribeImpostor(start) : std::nullopt;
}

// How much of `part` is sure not to end inside a character or a CRLF.
size_t SettledLength(std::string_view part) {
  for (size_t back = 1; back <= std::min<size_t>(4, part.size()); ++back) {
    const size_t last = part.size() - back;
    if (!IsContinuation(part[last])) return part[last] == '\n' ? last + 1 : last;
  }
  return part.size();
}

void UnifyLineEnds(std::string& text) {
  size_t kept = text.find('\r');
  if (kept == std::string::npos) return;
  for (size_t i = kept; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '\r' && text[i + 1] == '\n') continue;
    text[kept++] = c == '\r' ? '\n' : c;
  }
  text.resize(kept);
}

[[noreturn]] void FailEncoding(const std::string& path, int64_t line, std::string_view text) {
  for (size_t length = 1; length <= 4;) {
    if (!IsUtf8(text.substr(0, length))) {
      ++length;
      continue;
    }
    line += int{text[0] == '\n'};
    text.remove_prefix(length);
    length = 1;
  }
  Fail(ErrorKind::kInvalidArgument,
       "{}: line {} is not valid UTF-8, at the byte 0x{:02X}. Convert the file from its encoding, "
       "as with: iconv -f WINDOWS-1252 -t UTF-8",
       path, line, static_cast<uint8_t>(text[0]));
}

}  // namespace

void RequirePlainText(const ReadableFile& file) {
  const bool is_whole = file.info().size_bytes <= kPartBytes;
  if (const auto other = DescribeOtherThanText(ReadStart(file, kPartBytes), is_whole)) {
    Fail(ErrorKind::kInvalidArgument, "{}: {}", file.path(), *other);
  }
}

uint64_t ReadText(const ReadableFile& file, const ProgressCallback& progress,
                  const std::function<void(std::string_view)>& use) {
  const int64_t size = file.info().size_bytes;
  uint64_t crc = 0;
  int64_t line = 1;
  for (int64_t at = 0; at < size;) {
    std::string part = ReadRange(file, {at, std::min(size, at + kPartBytes)});
    if (at + std::ssize(part) < size) part.resize(SettledLength(part));
    crc = Crc64(AsBytes(part), crc);
    const bool has_mark = at == 0 && part.starts_with(kByteOrderMark);
    at += std::ssize(part);
    if (has_mark) part.erase(0, kByteOrderMark.size());
    UnifyLineEnds(part);
    if (!IsUtf8(part)) FailEncoding(file.path(), line, part);
    line += std::ranges::count(part, '\n');
    use(part);
    if (progress) progress(at, size);
  }
  return crc;
}

}  // namespace shardkeep::train
