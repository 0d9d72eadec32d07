// Tells tests whether they run under a sanitizer, where long loops of similar cases cost ten times
// as much and reach no new code. The optimised build always runs every case.
#pragma once

namespace shardkeep::testing {

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
inline constexpr bool kIsSanitized = true;
#else
inline constexpr bool kIsSanitized = false;
#endif

}  // namespace shardkeep::testing
