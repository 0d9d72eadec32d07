#include "convert/containers/stored/crc32.h"

#include <zlib.h>

#include <isa-l/crc.h>

namespace shardkeep {

uint32_t Crc32(ByteSpan data) {
  return crc32_gzip_refl(0, reinterpret_cast<const unsigned char*>(data.data()), data.size());
}

uint32_t Crc32Term(uint32_t crc, Range part, int64_t size_bytes) {
  constexpr uint32_t kOnes = 0xFFFFFFFF;
  // A CRC starts from ones and is inverted at the end. Only what is left without those is linear.
  const uLong remainder = crc32_combine(kOnes, crc ^ kOnes, part.size());
  return static_cast<uint32_t>(crc32_combine(remainder, 0, size_bytes - part.end));
}

std::vector<Range> PiecewiseCrc32::GapsIn(Range range) const {
  std::vector<Range> gaps;
  auto part = parts_.upper_bound(range.begin);
  if (part != parts_.begin()) --part;
  for (; part != parts_.end() && part->first < range.end; ++part) {
    if (part->first > range.begin) gaps.push_back({range.begin, part->first});
    range.begin = std::max(range.begin, part->second.end);
  }
  if (!range.empty()) gaps.push_back(range);
  return gaps;
}

void PiecewiseCrc32::Insert(Range range, uint32_t crc) {
  constexpr size_t kMostParts = 32 * kKiB;
  const auto next = parts_.lower_bound(range.end);
  const bool meets_next = next != parts_.end() && next->first == range.end;
  auto part = next == parts_.begin() ? parts_.end() : std::prev(next);
  if (part != parts_.end() && part->second.end == range.begin) {
    part->second = {range.end,
                    static_cast<uint32_t>(crc32_combine(part->second.crc, crc, range.size()))};
  } else if (meets_next || parts_.size() < kMostParts) {
    part = parts_.emplace_hint(next, range.begin, Part{range.end, crc});
  } else {
    has_dropped_ = true;
    return;
  }
  covered_bytes_ += range.size();
  if (!meets_next) return;
  const auto [end, next_crc] = next->second;
  part->second = {
      end, static_cast<uint32_t>(crc32_combine(part->second.crc, next_crc, end - range.end))};
  parts_.erase(next);
}

bool PiecewiseCrc32::Add(int64_t offset, ByteSpan data) {
  const Range range{offset, offset + std::ssize(data)};
  // The CRC is computed outside the lock, for the usual case that all of `data` is new.
  const uint32_t whole = Crc32(data);
  const std::lock_guard lock(mutex_);
  const std::vector<Range> gaps = GapsIn(range);
  for (const Range& gap : gaps) {
    Insert(gap, gap == range ? whole : Crc32(data.subspan(gap.begin - offset, gap.size())));
  }
  return !gaps.empty() && covered_bytes_ == size_bytes_;
}

bool PiecewiseCrc32::IsStarted() const {
  const std::lock_guard lock(mutex_);
  return covered_bytes_ > 0;
}

bool PiecewiseCrc32::HasDropped() const {
  const std::lock_guard lock(mutex_);
  return has_dropped_;
}

std::vector<Range> PiecewiseCrc32::Gaps() const {
  const std::lock_guard lock(mutex_);
  return GapsIn({0, size_bytes_});
}

std::optional<uint32_t> PiecewiseCrc32::Result() const {
  const std::lock_guard lock(mutex_);
  if (covered_bytes_ != size_bytes_) return std::nullopt;
  return parts_.empty() ? 0 : parts_.begin()->second.crc;
}

std::vector<std::pair<Range, uint32_t>> PiecewiseCrc32::Parts() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::pair<Range, uint32_t>> parts;
  parts.reserve(parts_.size());
  for (const auto& [begin, part] : parts_) parts.emplace_back(Range{begin, part.end}, part.crc);
  return parts;
}

void PiecewiseCrc32::Clear() {
  const std::lock_guard lock(mutex_);
  parts_.clear();
  covered_bytes_ = 0;
  has_dropped_ = false;
}

}  // namespace shardkeep
