#include "ckpt/native/format/hdf5_encoding.h"

#include <bit>

#include "ckpt/base/bytes.h"

namespace shardkeep::hdf5 {
namespace {

using Words = std::array<uint32_t, 3>;

// Returns `state` plus the first 12 bytes of `block`.
inline Words Absorb(Words state, std::string_view block) {
  return {state[0] + LoadScalar<uint32_t>(block.data()), state[1] + LoadScalar<uint32_t>(&block[4]),
          state[2] + LoadScalar<uint32_t>(&block[8])};
}

// Each round changes one word by another, and passes their roles on to the next.
template <int... kRotations>
Words Stir(Words w) {
  ((w = {w[1], w[2] + w[1], (w[0] - w[2]) ^ std::rotl(w[2], kRotations)}), ...);
  return w;
}

template <int... kRotations>
uint32_t Conclude(Words w) {
  ((w = {w[1], (w[2] ^ w[1]) - std::rotl(w[1], kRotations), w[0]}), ...);
  return w[1];
}

}  // namespace

uint32_t Hash(std::string_view bytes) {
  const auto seed = static_cast<uint32_t>(0xDEADBEEF + bytes.size());
  if (bytes.empty()) return seed;
  Words state = {seed, seed, seed};
  for (; bytes.size() > sizeof state; bytes.remove_prefix(sizeof state)) {
    state = Stir<4, 6, 8, 16, 19, 4>(Absorb(state, bytes));
  }
  std::array<char, sizeof state> last = {};
  bytes.copy(last.data(), last.size());
  return Conclude<14, 11, 25, 16, 4, 14, 24>(Absorb(state, {last.data(), last.size()}));
}

}  // namespace shardkeep::hdf5
