// SHA-256, through OpenSSL.
#pragma once

#include <memory>
#include <string>

#include "ckpt/base/bytes.h"

struct evp_md_ctx_st;

namespace shardkeep {

// Hashes the bytes that are added. Methods throw Error (kUnsupported) if OpenSSL refuses.
class Sha256 {
 public:
  Sha256();

  void Add(ByteSpan data);
  std::string Finish();  // Returns the hash in hexadecimal.

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> state_;
};

}  // namespace shardkeep
