#include "ckpt/dist/error_codec.h"

#include <utility>
#include <vector>

#include "ckpt/base/archive.h"

namespace shardkeep {

std::string EncodeError(const Error& error) {
  return Encode(error.kind(), std::string(error.message()), error.remedies());
}

Error DecodeError(std::string_view bytes) {
  ErrorKind kind{};
  std::string message;
  std::vector<Remedy> remedies;
  Decode(bytes, kind, message, remedies);
  return {kind, message, std::move(remedies)};
}

}  // namespace shardkeep
