#pragma once

#include <cstdint>
#include <span>

namespace shardkeep::train {

// Takes the ids of a file as it is parsed.
class TokenSink {
 public:
  virtual ~TokenSink() = default;

  // Before all else.
  virtual void ExpectUpTo(int32_t largest_id) = 0;
  virtual void Add(std::span<const int32_t> ids) = 0;
  // Only for a file that is made of records.
  virtual void EndRecord() = 0;
};

}  // namespace shardkeep::train
