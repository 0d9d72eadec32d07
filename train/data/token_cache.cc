#include "train/data/token_cache.h"

#include <algorithm>
#include <chrono>
#include <optional>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/random_id.h"
#include "ckpt/base/text.h"
#include "ckpt/digest/crc64.h"
#include "ckpt/io/file_util.h"
#include "ckpt/io/path.h"
#include "train/data/text_file.h"
#include "train/data/tokenizer/tokenizer.h"

namespace shardkeep::train {
namespace {

// The number must grow whenever the layout changes, or the same input gives other ids.
constexpr std::string_view kExtension = ".tokens1";
constexpr std::string_view kPartial = ".partial-";
// A live writer adds to its file many times a second.
constexpr std::chrono::minutes kAbandonedAfter{10};

// Follows the ids.
struct Footer {
  uint64_t id_bytes = 0;
  uint64_t largest_id = 0;
  uint64_t ids_crc = 0;
  uint64_t seal = 0;  // Ties the other fields to the file's name.

  uint64_t SealFor(const std::string& path) const {
    return Crc64(
        AsBytes(fmt::format("{} {} {} {}", BaseName(path), id_bytes, largest_id, ids_crc)));
  }
};

int64_t IdsEnd(const ReadableFile& file) {
  return file.info().size_bytes - int64_t{sizeof(Footer)};
}

uint64_t CrcOfStart(const ReadableFile& file, int64_t size_bytes) {
  uint64_t crc = 0;
  for (int64_t at = 0; at < size_bytes; at += kMiB) {
    crc = Crc64(AsBytes(ReadRange(file, {at, std::min(size_bytes, at + kMiB)})), crc);
  }
  return crc;
}

std::optional<Footer> ReadFooter(const ReadableFile& file) {
  if (IdsEnd(file) < 0) return std::nullopt;
  const auto footer =
      LoadScalar<Footer>(ReadRange(file, {IdsEnd(file), file.info().size_bytes}).data());
  const bool is_valid =
      footer.seal == footer.SealFor(file.path()) && (footer.id_bytes == 2 || footer.id_bytes == 4);
  return is_valid ? std::optional(footer) : std::nullopt;
}

std::optional<Footer> FooterIfIntact(FileSystem& fs, const std::string& path) {
  if (!fs.Stat(path)) return std::nullopt;
  const std::unique_ptr<ReadableFile> file = fs.OpenForRead(path);
  const std::optional<Footer> footer = ReadFooter(*file);
  return footer && footer->ids_crc == CrcOfStart(*file, IdsEnd(*file)) ? footer : std::nullopt;
}

// Removes the partial files that are abandoned, and those for `finished`, which nobody needs.
void RemoveLeftovers(FileSystem& fs, const std::string& directory, std::string_view finished = {}) {
  const std::string marker = fmt::format("{}{}", kExtension, kPartial);
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  for (const std::string& name : fs.List(directory)) {
    if (name.find(marker) == std::string::npos) continue;
    const std::string path = JoinPath(directory, name);
    const std::optional<FileInfo> info = fs.Stat(path);
    if (!info) continue;
    if ((!finished.empty() && name.starts_with(finished)) ||
        now - std::chrono::nanoseconds(info->modified_ns) > kAbandonedAfter) {
      UnlessOutOfReach([&] { fs.Remove(path); });
    }
  }
}

Footer WriteTokens(const ReadableFile& text, uint64_t text_crc, Tokenizer& tokenizer,
                   const std::string& final_path, WritableFile& out, const Context& context) {
  Footer footer{.id_bytes = tokenizer.largest_id() <= UINT16_MAX ? 2U : 4U};
  int64_t written = 0;
  const auto append = [&](std::span<const int32_t> ids) {
    std::string bytes;
    for (const int32_t id : ids) {
      bytes.append(reinterpret_cast<const char*>(&id), footer.id_bytes);
      footer.largest_id = std::max<uint64_t>(footer.largest_id, id);
    }
    out.Write(written, AsBytes(bytes));
    written += std::ssize(bytes);
    footer.ids_crc = Crc64(AsBytes(bytes), footer.ids_crc);
  };
  const uint64_t crc =
      ReadText(text, context.progress, [&](std::string_view part) { append(tokenizer.Add(part)); });
  if (crc != text_crc) {
    Fail(ErrorKind::kReplaced,
         "{}: the file changed while it was being tokenized. Start again once it is complete.",
         text.path());
  }
  append(tokenizer.Finish());
  footer.seal = footer.SealFor(final_path);
  out.Write(written, std::as_bytes(std::span(&footer, 1)));
  out.Sync();
  out.Close();
  return footer;
}

// The directory is not synced: a cache that a power cut loses is built again.
Footer Build(const ReadableFile& text, uint64_t text_crc, const std::string& path,
             const DatasetOptions& options, const Context& context) {
  FileSystem& fs = context.fs();
  Tokenizer tokenizer(options.tokenizer->text, options.tokenizer->origin, text.path());
  fs.CreateDirectories(options.cache_directory);
  RemoveLeftovers(fs, options.cache_directory);
  const std::string partial = fmt::format("{}{}{}", path, kPartial, Hex(RandomId()));
  try {
    const Footer footer = WriteTokens(text, text_crc, tokenizer, path,
                                      *fs.Create(partial, WriteMode::kBuffered), context);
    fs.Rename(partial, path, RenameMode::kReplace);
    return footer;
  } catch (const Error&) {
    UnlessOutOfReach([&] { fs.Remove(partial); });
    // Another job may have finished first, and taken our partial file for a leftover.
    if (const std::optional<Footer> footer = FooterIfIntact(fs, path)) return *footer;
    throw;
  }
}

}  // namespace

std::string EnsureTokenCache(const ReadableFile& text, const DatasetOptions& options,
                             const Context& context) {
  FileSystem& fs = context.fs();
  const uint64_t text_crc = CrcOfStart(text, text.info().size_bytes);
  const std::string name = fmt::format("{}-{}{}", Hex(text_crc),
                                       Hex(Crc64(AsBytes(options.tokenizer->text))), kExtension);
  std::string path = JoinPath(options.cache_directory, name);
  const bool was_there = fs.Stat(path).has_value();
  std::optional<Footer> footer = FooterIfIntact(fs, path);
  if (!footer) {
    if (was_there) {
      context.Note(fmt::format("{} is damaged, so {} is tokenized again.", path, text.path()));
    }
    footer = Build(text, text_crc, path, options, context);
  }
  RemoveLeftovers(fs, options.cache_directory, name);
  if (std::cmp_greater_equal(footer->largest_id, options.vocab_size)) {
    Fail(ErrorKind::kInvalidArgument,
         "{}: {} gives token ids up to {}, but the model's ids end at {}. Set data.tokenizer to "
         "the model's own tokenizer.json.",
         text.path(), options.tokenizer->origin, footer->largest_id, options.vocab_size - 1);
  }
  return path;
}

TokenFile OpenTokenCache(FileSystem& fs, const std::string& path) {
  if (!fs.Stat(path)) {
    Fail(ErrorKind::kNotFound,
         "{}: rank 0 has written this file, but it is not here. Keep the run on a file system that "
         "all ranks share.",
         path);
  }
  std::unique_ptr<ReadableFile> file = fs.OpenForRead(path);
  const std::optional<Footer> footer = ReadFooter(*file);
  if (!footer) Fail(ErrorKind::kCorrupt, "{}: the file is damaged. Remove it.", path);
  const IdType type{.size_bytes = static_cast<int>(footer->id_bytes), .is_signed = false};
  const int64_t count = IdsEnd(*file) / type.size_bytes;
  return {.file = std::move(file), .type = type, .count = count, .checksum = footer->ids_crc};
}

}  // namespace shardkeep::train
