#include "convert/containers/stored/record.h"

#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"

namespace shardkeep {

Record::Record(const RecordPlace& place, size_t stream, std::string path, std::string label)
    : Extent{place.inflated_bytes ? 0 : place.bytes.begin,
             place.inflated_bytes.value_or(place.bytes.size())},
      place_(place),
      stream_(stream),
      path_(std::move(path)),
      name_(std::move(label)),
      seen_(size_bytes) {}

void Record::NameAfter(const std::string& tensor) {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(has_tensors_name_, true)) name_ = tensor;
}

std::string Record::name() const {
  const std::lock_guard lock(mutex_);
  return name_;
}

void Record::See(int64_t position, ByteSpan data) const {
  if (!place_.crc32) return;
  if (!seen_.Result()) seen_.Add(position, data);
  Check();
}

void Record::Check() const {
  if (place_.crc32 && seen_.Result().value_or(*place_.crc32) != *place_.crc32) FailDamaged();
}

void Record::FailDamaged() const {
  Fail(ErrorKind::kCorrupt,
       "{}: the record that holds {} is damaged: bytes {} to {} of the file do not match their "
       "CRC-32. Copy the file again, or use an earlier checkpoint.",
       path_, Quoted(name()), place_.bytes.begin, place_.bytes.end - 1);
}

}  // namespace shardkeep
