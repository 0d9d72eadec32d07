#include "ckpt/digest/sha256.h"

#include <array>

#include <openssl/evp.h>

#include "ckpt/base/fail.h"

namespace shardkeep {
namespace {

void Check(int result) {
  if (result != 1) Fail(ErrorKind::kUnsupported, "OpenSSL could not compute a SHA-256.");
}

}  // namespace

Sha256::Sha256() : state_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  Check(state_ ? EVP_DigestInit_ex(state_.get(), EVP_sha256(), nullptr) : 0);
}

void Sha256::Add(ByteSpan data) { Check(EVP_DigestUpdate(state_.get(), data.data(), data.size())); }

std::string Sha256::Finish() {
  std::array<unsigned char, 32> bytes = {};
  Check(EVP_DigestFinal_ex(state_.get(), bytes.data(), nullptr));
  std::string hex;
  for (const unsigned char byte : bytes) hex += fmt::format("{:02x}", byte);
  return hex;
}

}  // namespace shardkeep
