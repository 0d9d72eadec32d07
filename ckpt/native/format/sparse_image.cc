#include "ckpt/native/format/sparse_image.h"

#include <algorithm>

namespace shardkeep {

void SparseImage::Write(int64_t offset, ByteSpan data) {
  const Range range{offset, offset + std::ssize(data)};
  size_ = std::max(size_, range.end);
  for (int64_t page = RoundDown(offset, kPageBytes); page < range.end; page += kPageBytes) {
    const Range part = Intersect(range, {page, page + kPageBytes});
    std::copy_n(data.begin() + (part.begin - offset), part.size(),
                pages_[page].begin() + (part.begin - page));
  }
}

void SparseImage::Read(int64_t offset, MutableByteSpan out) const {
  const Range range{offset, offset + std::ssize(out)};
  std::ranges::fill(out, std::byte{0});
  for (auto page = pages_.lower_bound(RoundDown(offset, kPageBytes));
       page != pages_.end() && page->first < range.end; ++page) {
    const Range part = Intersect(range, {page->first, page->first + kPageBytes});
    std::copy_n(page->second.begin() + (part.begin - page->first), part.size(),
                out.begin() + (part.begin - offset));
  }
}

}  // namespace shardkeep
