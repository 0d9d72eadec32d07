#include "convert/containers/stored/inflated_file.h"

#include <zlib.h>

#include <algorithm>
#include <list>
#include <mutex>
#include <new>
#include <utility>
#include <vector>

#include "ckpt/base/fail.h"
#include "ckpt/io/file_util.h"

namespace shardkeep {
namespace {

constexpr int64_t kStepBytes = 64 * kKiB;

// A position in the stream, with the state that zlib needs to continue from there.
class Cursor {
 public:
  Cursor() {
    if (inflateInit2(&stream_, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
  }
  Cursor(const Cursor& other) : consumed_(other.consumed_), position_(other.position_) {
    if (inflateCopy(&stream_, &other.stream_) != Z_OK) throw std::bad_alloc();
  }
  Cursor& operator=(const Cursor&) = delete;
  ~Cursor() { inflateEnd(&stream_); }

  int64_t position() const { return position_; }

  void Read(const ReadableFile& file, Range bytes, MutableByteSpan out) {
    std::string input;
    stream_.avail_in = 0;
    while (!out.empty()) {
      if (stream_.avail_in == 0) {
        const int64_t from = bytes.begin + consumed_;
        input = ReadRange(file, {from, std::min(bytes.end, from + kStepBytes)});
        stream_.next_in = reinterpret_cast<Bytef*>(input.data());
        stream_.avail_in = input.size();
      }
      const uInt offered = stream_.avail_in;
      const uInt room = std::min(std::ssize(out), kGiB);
      stream_.next_out = reinterpret_cast<Bytef*>(out.data());
      stream_.avail_out = room;
      const int status = inflate(&stream_, Z_NO_FLUSH);
      consumed_ += offered - stream_.avail_in;
      position_ += room - stream_.avail_out;
      out = out.subspan(room - stream_.avail_out);
      if (status == Z_OK || (status == Z_STREAM_END && out.empty())) continue;
      Fail(ErrorKind::kCorrupt,
           "{}: the compressed data at bytes {} to {} is damaged. Copy the file again.",
           file.path(), bytes.begin, bytes.end - 1);
    }
  }

 private:
  // The stream is mutable because inflateCopy takes a pointer that is not const.
  mutable z_stream stream_{};
  int64_t consumed_ = 0;
  int64_t position_ = 0;
};

class InflatedFile final : public ReadableFile {
 public:
  InflatedFile(std::shared_ptr<const ReadableFile> file, Range bytes, int64_t size_bytes)
      : file_(std::move(file)), bytes_(bytes), info_(file_->info()) {
    info_.size_bytes = size_bytes;
  }

  const std::string& path() const override { return file_->path(); }
  const FileInfo& info() const override { return info_; }
  bool WasWritten() const override { return file_->WasWritten(); }
  bool IsCached(int64_t) const override { return true; }
  int64_t ReadDirect(int64_t offset, MutableByteSpan out) const override {
    return Read(offset, out);
  }

  int64_t Read(int64_t offset, MutableByteSpan out) const override {
    if (offset >= info_.size_bytes) return 0;
    out = out.first(std::min(std::ssize(out), info_.size_bytes - offset));
    const std::lock_guard lock(mutex_);
    Cursor& cursor = CursorBefore(offset);
    std::vector<std::byte> skipped(std::min(offset - cursor.position(), 16 * kStepBytes));
    while (cursor.position() < offset) {
      const int64_t size = std::min(std::ssize(skipped), offset - cursor.position());
      cursor.Read(*file_, bytes_, std::span(skipped).first(size));
    }
    cursor.Read(*file_, bytes_, out);
    return std::ssize(out);
  }

 private:
  // Returns the nearest cursor at or before `offset`. A cursor that will have to skip bytes leaves
  // a copy behind, for the thread that is about to ask for those bytes.
  Cursor& CursorBefore(int64_t offset) const {
    constexpr size_t kMostCursors = 8;
    auto best = cursors_.end();
    for (auto it = cursors_.begin(); it != cursors_.end(); ++it) {
      if (it->position() <= offset && (best == cursors_.end() || it->position() > best->position()))
        best = it;
    }
    if (best == cursors_.end()) {
      cursors_.emplace_front();
    } else {
      cursors_.splice(cursors_.begin(), cursors_, best);
    }
    if (cursors_.front().position() < offset) cursors_.push_front(cursors_.front());
    while (cursors_.size() > kMostCursors) cursors_.pop_back();
    return cursors_.front();
  }

  std::shared_ptr<const ReadableFile> file_;
  Range bytes_;
  FileInfo info_;
  mutable std::mutex mutex_;
  mutable std::list<Cursor> cursors_;  // The most recently used cursor comes first.
};

}  // namespace

std::unique_ptr<ReadableFile> OpenInflated(std::shared_ptr<const ReadableFile> file, Range bytes,
                                           int64_t size_bytes) {
  return std::make_unique<InflatedFile>(std::move(file), bytes, size_bytes);
}

}  // namespace shardkeep
