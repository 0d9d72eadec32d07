#include "ckpt/io/segment_writer.h"

#include <algorithm>
#include <stdexcept>

namespace shardkeep {

SegmentWriter::SegmentWriter(FileSystem& fs, const std::string& path, int64_t size_bytes,
                             int64_t segment_bytes, BufferPool& buffers)
    : file_(fs.Create(path, WriteMode::kDirect)),
      size_bytes_(size_bytes),
      segment_bytes_(segment_bytes),
      buffers_(buffers) {
  if (size_bytes > 0) file_->Reserve(RoundUp(size_bytes, kDirectAlignment));
}

Range SegmentWriter::SegmentRange(int64_t index) const {
  return {index * segment_bytes_, std::min(size_bytes_, (index + 1) * segment_bytes_)};
}

std::byte* SegmentWriter::Open(int64_t index) {
  const std::lock_guard lock(mutex_);
  auto found = open_.find(index);
  if (found == open_.end()) {
    const int64_t capacity = std::min(segment_bytes_, RoundUp(size_bytes_, kDirectAlignment));
    found =
        open_.emplace(index, Segment{buffers_.Take(capacity), SegmentRange(index).size()}).first;
  }
  return found->second.buffer.data();
}

void SegmentWriter::Credit(int64_t index, int64_t bytes) {
  std::unique_lock lock(mutex_);
  open_.at(index).missing_bytes -= bytes;
  if (open_.at(index).missing_bytes > 0) return;
  const auto complete = open_.extract(index);
  ++completed_;
  lock.unlock();

  const Range range = SegmentRange(index);
  const MutableByteSpan padded(complete.mapped().buffer.data(),
                               RoundUp(range.size(), kDirectAlignment));
  std::ranges::fill(padded.subspan(range.size()), std::byte{0});
  file_->Write(range.begin, padded);
}

void SegmentWriter::Fill(Range range, const Filler& fill) {
  if (range.end > size_bytes_) throw std::logic_error("a write goes past the file's planned size");
  while (!range.empty()) {
    const int64_t index = range.begin / segment_bytes_;
    const int64_t size = Intersect(range, SegmentRange(index)).size();
    fill(range.begin, MutableByteSpan(Open(index) + range.begin % segment_bytes_, size));
    Credit(index, size);
    range.begin += size;
  }
}

void SegmentWriter::Write(int64_t offset, ByteSpan data) {
  Fill({offset, offset + std::ssize(data)}, [&](int64_t at, MutableByteSpan out) {
    std::memcpy(out.data(), data.data() + (at - offset), out.size());
  });
}

void SegmentWriter::Finish() {
  if (!open_.empty() || completed_ != CeilDiv(size_bytes_, segment_bytes_)) {
    throw std::logic_error("a file was finished with parts of it unwritten");
  }
  if (size_bytes_ % kDirectAlignment != 0) file_->Truncate(size_bytes_);
  file_->Sync();
  file_->Close();
}

}  // namespace shardkeep
