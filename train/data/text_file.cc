#include "train/data/text_file.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/containers/signatures.h"
#include "train/data/byte_stream.h"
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
    {"\x1F\x8B", "the file is compressed with gzip twice. Unpack it first."},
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

[[noreturn]] void RefuseFile(const ReadableFile& file, std::string_view description) {
  Fail(ErrorKind::kInvalidArgument, "{}: {}", file.path(), description);
}

// Returns the length of a prefix of `part` that is sure not to end inside a character or a CRLF.
size_t SettledLength(std::string_view part) {
  for (size_t back = 1; back <= std::min<size_t>(4, part.size()); ++back) {
    const size_t last = part.size() - back;
    if (CharacterBytes(part[last]) > 0) return part[last] == '\n' ? last + 1 : last;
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
  for (; CodePoint(text) != kNoCodePoint; text.remove_prefix(CharacterBytes(text[0]))) {
    line += int{text[0] == '\n'};
  }
  Fail(ErrorKind::kInvalidArgument,
       "{}: line {} is not valid UTF-8, at the byte 0x{:02X}. Save the file as UTF-8.", path, line,
       static_cast<uint8_t>(text[0]));
}

}  // namespace

std::string ReadTextStart(const ReadableFile& file) {
  std::string start = ByteStream(file).Read(kPartBytes);
  if (start.starts_with(kByteOrderMark)) start.erase(0, kByteOrderMark.size());
  for (const auto& [magic, description] : kSignatures) {
    if (start.starts_with(magic)) RefuseFile(file, description);
  }
  if (start.find('\0') != std::string::npos) {
    RefuseFile(file,
               "the file has NUL bytes, so it is binary, or text in another encoding. Save text as "
               "UTF-8, and "
               "token ids with numpy.save.");
  }
  return start;
}

bool StartsAsJson(std::string_view start) {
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

void RequirePlainText(const ReadableFile& file) {
  const std::string start = ReadTextStart(file);
  if (start.empty()) RefuseFile(file, "the file is empty. Give one with text in it.");
  if (StartsAsJson(start)) {
    RefuseFile(file,
               "this is JSON or JSON Lines, and the model would learn its syntax. Extract the text "
               "first, as with: jq -r .text");
  }
  // Only a short file can be a failed download. A long file of markup is a corpus, not an error
  // page.
  if (start.size() + kByteOrderMark.size() >= kPartBytes) return;
  if (const std::optional<std::string> other = DescribeFailedDownload(start))
    RefuseFile(file, *other);
}

uint64_t ReadText(const ReadableFile& file, const ProgressCallback& progress,
                  const std::function<void(std::string_view)>& use) {
  ByteStream stream(file);
  int64_t line = 1;
  std::string unsettled;
  for (bool is_first = true, is_last = false; !is_last; is_first = false) {
    std::string part = stream.Read(kPartBytes);
    is_last = std::ssize(part) < kPartBytes;
    part.insert(0, unsettled);
    unsettled = is_last ? "" : part.substr(SettledLength(part));
    part.resize(part.size() - unsettled.size());
    if (is_first && part.starts_with(kByteOrderMark)) part.erase(0, kByteOrderMark.size());
    UnifyLineEnds(part);
    if (!IsUtf8(part)) FailEncoding(file.path(), line, part);
    line += std::ranges::count(part, '\n');
    use(part);
    if (progress) progress(stream.offset_bytes(), file.info().size_bytes);
  }
  return stream.crc();
}

uint64_t ReadLines(const ReadableFile& file, const ProgressCallback& progress,
                   const std::function<void(int64_t, std::string_view)>& use) {
  int64_t number = 0;
  std::string line;
  const uint64_t crc = ReadText(file, progress, [&](std::string_view part) {
    for (size_t end = 0; (end = part.find('\n')) != std::string_view::npos;) {
      use(++number, line.append(part.substr(0, end)));
      line.clear();
      part.remove_prefix(end + 1);
    }
    line += part;
  });
  if (!line.empty()) use(++number, line);
  return crc;
}

}  // namespace shardkeep::train
