// The interface through which a parser hands over token ids.
#pragma once

#include <cstdint>
#include <span>

namespace shardkeep::train {

// Receives the token ids of a file while the file is parsed.
class TokenSink {
 public:
  virtual ~TokenSink() = default;

  // Announces that no id will exceed `largest_id`. The parser calls this before anything else.
  virtual void ExpectUpTo(int32_t largest_id) = 0;
  virtual void Add(std::span<const int32_t> ids) = 0;
  // Ends the current record, such as a protein. The parser calls this only if the file is made of
  // records.
  virtual void EndRecord() = 0;
};

}  // namespace shardkeep::train
